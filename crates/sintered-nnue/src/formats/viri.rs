//! viriformat: a marlinformat board, then a move and White's score for each ply, then four zero bytes.

use super::entry::LabelledBoard;
use super::{FileEntry, GameError, MAX_PLIES, marlin};
use crate::chess::{Move, MoveKind};

pub(super) const END: [u8; 4] = [0; 4];

/// Replays the game at the start of `bytes`, and gives its length.
pub(super) fn decode(bytes: &[u8], mut visit: impl FnMut(&FileEntry<'_>)) -> Result<usize, GameError> {
    let cut = || GameError::at(0, format!("the file is cut: it ends {} bytes into a game", bytes.len()));
    let (start, plies) = bytes.split_first_chunk().ok_or_else(cut)?;
    let LabelledBoard { mut board, whites_outcome, .. } =
        marlin::decode(start).map_err(|cause| GameError::at(0, cause))?;
    for (count, &ply) in plies.as_chunks().0.iter().enumerate() {
        let offset = start.len() + END.len() * count;
        if ply == END {
            return Ok(offset + END.len());
        } else if count == MAX_PLIES {
            return Err(GameError::at(0, format!("the game has more than {MAX_PLIES} plies")));
        }
        let played = decode_move(u16::from_le_bytes([ply[0], ply[1]]));
        let score = i16::from_le_bytes([ply[2], ply[3]]);
        let next = board.after(played).map_err(|cause| GameError::at(offset, cause))?;
        visit(&FileEntry::for_white(&board, Some(played), score, whites_outcome));
        board = next;
    }
    Err(cut())
}

/// Adds a ply to the game in `out`, which it starts if that is empty.
pub(super) fn encode(entry: &FileEntry<'_>, played: Move, out: &mut Vec<u8>) {
    if out.is_empty() {
        marlin::encode(entry, out);
    }
    out.extend(encode_move(played).to_le_bytes());
    out.extend(entry.whites_labels().0.to_le_bytes());
}

/// From the lowest bit, a move has six for `from`, six for `to`, two for a promotion's piece, and two for its kind.
#[inline]
fn decode_move(code: u16) -> Move {
    let promotion = MoveKind::Promotion((code >> 12) as u8 & 3);
    let kind = [MoveKind::Plain, MoveKind::EnPassant, MoveKind::Castling, promotion][usize::from(code >> 14)];
    Move { from: code as u8 & 63, to: (code >> 6) as u8 & 63, kind }
}

fn encode_move(played: Move) -> u16 {
    let kind = match played.kind {
        MoveKind::Plain => 0,
        MoveKind::EnPassant => 1,
        MoveKind::Castling => 2,
        MoveKind::Promotion(_) => 3,
    };
    u16::from(played.from) | u16::from(played.to) << 6 | u16::from(played.promotion_number()) << 12 | kind << 14
}
