//! The 32-byte board of marlinformat, which also starts each game of viriformat.

use super::FileEntry;
use super::entry::LabelledBoard;
use crate::GameResult;
use crate::chess::{Board, PieceKind, bit, pack, unpack};
use crate::error::ensure;

/// The kind that stands for a rook that may castle.
const UNMOVED_ROOK: u8 = 6;
const NO_SQUARE: u8 = 64;
/// This bit shares a byte with the en-passant square.
const BLACK_TO_MOVE: u8 = 128;

pub(super) fn decode(bytes: &[u8; 32]) -> Result<LabelledBoard, String> {
    let occupied = u64::from_le_bytes(std::array::from_fn(|i| bytes[i]));
    let pieces = || unpack(occupied, std::array::from_fn(|i| bytes[8 + i]));
    let [.., turn, clock, number_low, number_high, score_low, score_high, outcome, _] = *bytes;
    ensure!(pieces().all(|(_, code)| code & 7 != 7), "a piece is of kind 7, but the kinds go from 0 to 6");
    let (black, en_passant) = (turn & BLACK_TO_MOVE != 0, turn & !BLACK_TO_MOVE);
    ensure!(en_passant <= NO_SQUARE, "the en-passant square is {en_passant}, but squares go from 0 to 63");
    let outcome = GameResult::from_byte(outcome).ok_or_else(|| format!("the result is {outcome}, not 0, 1 or 2"))?;

    let mut rooks = 0;
    let plain = pieces().map(|(square, code)| {
        if code & 7 != UNMOVED_ROOK {
            return (square, code);
        }
        rooks |= bit(square);
        (square, code & 8 | PieceKind::Rook as u8)
    });
    let board = Board::new(plain, black)?
        .with_rights(rooks, (en_passant != NO_SQUARE).then_some(en_passant))
        .with_move_number(clock.into(), u16::from_le_bytes([number_low, number_high]));
    Ok(LabelledBoard { board, whites_score: i16::from_le_bytes([score_low, score_high]), whites_outcome: outcome })
}

pub(super) fn encode(entry: &FileEntry<'_>, out: &mut Vec<u8>) {
    let (board, (score, outcome)) = (entry.board(), entry.whites_labels());
    let code = |square| {
        let code = board.code(square);
        if board.castling() & bit(square) == 0 { code } else { code & 8 | UNMOVED_ROOK }
    };
    out.extend(board.occupied().to_le_bytes());
    out.extend(pack(board.occupied(), code));
    out.push(BLACK_TO_MOVE * u8::from(board.black_to_move()) + board.en_passant().unwrap_or(NO_SQUARE));
    out.push(board.halfmove_clock().try_into().unwrap_or(u8::MAX));
    out.extend(board.move_number().to_le_bytes());
    out.extend(score.to_le_bytes());
    out.extend([outcome as u8, 0]);
}
