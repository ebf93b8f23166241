//! Stockfish's binpack. A file is a series of chunks, each with a header and some *chains*. A chain is one game: a
//! *stem* with a board and its move, and then a few bits for each further ply.
//!
//! | Bytes of a stem | Hold, big-endian |
//! |---|---|
//! | 0 to 7 | the occupied squares |
//! | 8 to 23 | a nibble for each piece |
//! | 24, 25 | the move: two bits of kind, six for `from`, six for `to`, and two for a promotion's piece |
//! | 26, 27 | the score |
//! | 28, 29 | two bits of result, and the ply |
//! | 30, 31 | the halfmove clock |
//! | 32, 33 | how many plies follow |
//!
//! A further move is stored as two choices: which of the mover's pieces, and which of that piece's targets. Its score
//! is stored as the change from the one before, seen from the same side. Signed numbers are zigzag-coded.

use sintered::Result;

use super::{FileEntry, GameError, InputFile, MAX_GAME};
use crate::GameResult;
use crate::chess::{Board, Move, MoveKind, PieceKind, Squares, bit, pack, unpack};

pub(super) const MAGIC: &[u8; 4] = b"BINP";
const STEM: usize = 34;
/// Where in a stem these fields start.
const MOVE_OFFSET: usize = 24;
const RESULT_OFFSET: usize = 28;
const MAX_PLY: u32 = (1 << 14) - 1;

// Below these, a nibble is `2 * kind + is_black`.
const PASSED_PAWN: u8 = 12;
const WHITE_UNMOVED_ROOK: u8 = 13;
const BLACK_UNMOVED_ROOK: u8 = 14;
const BLACK_KING_TO_MOVE: u8 = 15;

/// Replays the next chain, and gives its bytes. The cursor's context is the end of the chunk.
pub(super) fn read(input: &mut InputFile, visit: impl FnMut(&FileEntry<'_>)) -> Result<Option<&[u8]>> {
    while input.cursor.offset == input.cursor.context {
        if input.peek(1)?.is_empty() {
            return Ok(None);
        }
        enter_chunk(input)?;
    }
    let left_in_chunk = input.cursor.context.saturating_sub(input.cursor.offset);
    let decoded = decode_chain(input.peek(left_in_chunk.min(MAX_GAME as u64) as usize)?, visit);
    input.take_game(decoded).map(Some)
}

/// Steps over a chunk's header, and notes where the chunk ends.
fn enter_chunk(input: &mut InputFile) -> Result<()> {
    const HEADER: usize = 8;
    let length = match input.peek(HEADER)?.split_first_chunk() {
        Some((MAGIC, &[a, b, c, d])) => u64::from(u32::from_le_bytes([a, b, c, d])),
        Some((MAGIC, _)) => return Err(input.error_at(0, "the file is cut in a chunk's header")),
        _ => return Err(input.error_at(0, "a chunk must start with BINP")),
    };
    let end = input.cursor.offset + HEADER as u64 + length;
    if let Some(size) = input.size().filter(|&size| size < end) {
        let cause = format!("the file is cut: this chunk ends at byte {end}, and the file at {size}");
        return Err(input.error_at(0, cause));
    }
    input.take(HEADER);
    input.cursor.context = end;
    Ok(())
}

/// Replays the chain at the start of `bytes`, and gives its length.
fn decode_chain(bytes: &[u8], mut visit: impl FnMut(&FileEntry<'_>)) -> Result<usize, GameError> {
    let (stem, rest) = bytes.split_first_chunk::<STEM>().ok_or_else(|| GameError::at(0, CUT))?;
    let field = |index: usize| u16::from_be_bytes([stem[MOVE_OFFSET + 2 * index], stem[MOVE_OFFSET + 2 * index + 1]]);
    let [move_code, score, result_and_ply, clock, further_plies] = std::array::from_fn(field);
    let board = decode_board(stem).map_err(|cause| GameError::at(0, cause))?;
    let mut board = board.with_counters(clock, u32::from(result_and_ply) & MAX_PLY);
    let mut score = from_zigzag(score);
    let mut outcome = match from_zigzag(result_and_ply >> 14) {
        -1 => GameResult::Loss,
        0 => GameResult::Draw,
        1 => GameResult::Win,
        _ => return Err(GameError::at(RESULT_OFFSET, "the result is -2, not -1, 0 or 1")),
    };
    let has_no_move = move_code == 0 && further_plies == 0;
    if has_no_move {
        visit(&FileEntry::played(&board, None, score, outcome));
        return Ok(STEM);
    }

    let mut bits = BitReader { bytes: rest, used: 0 };
    let (mut played, mut move_offset) = (decode_move(move_code), MOVE_OFFSET);
    for plies_left in (0..=further_plies).rev() {
        let next = board.after(played).map_err(|cause| GameError::at(move_offset, cause))?;
        visit(&FileEntry::played(&board, Some(played), score, outcome));
        if plies_left > 0 {
            board = next;
            outcome = outcome.flipped();
            move_offset = STEM + bits.used / 8;
            played = bits.read_move(&board).map_err(|cause| GameError::at(move_offset, cause))?;
            let change = bits.read_number().map_err(|cause| GameError::at(move_offset, cause))?;
            score = from_zigzag(change).wrapping_sub(score);
        }
    }
    Ok(STEM + bits.used.div_ceil(8))
}

/// The move of a stem.
fn decode_move(code: u16) -> Move {
    let kinds = [MoveKind::Plain, MoveKind::Promotion(code as u8 & 3), MoveKind::Castling, MoveKind::EnPassant];
    Move { from: (code >> 8) as u8 & 63, to: code as u8 >> 2, kind: kinds[usize::from(code >> 14)] }
}

fn encode_move(played: Move) -> u16 {
    let kind = match played.kind {
        MoveKind::Plain => 0,
        MoveKind::Promotion(_) => 1,
        MoveKind::Castling => 2,
        MoveKind::EnPassant => 3,
    };
    kind << 14 | u16::from(played.from) << 8 | u16::from(played.to) << 2 | u16::from(played.promotion_number())
}

fn decode_board(stem: &[u8; STEM]) -> Result<Board, String> {
    let occupied = u64::from_be_bytes(std::array::from_fn(|i| stem[i]));
    let pieces = || unpack(occupied, std::array::from_fn(|i| stem[8 + i]));
    let (mut rooks, mut en_passant) = (0, None);
    let plain = pieces().map(|(square, nibble)| {
        let (kind, black) = match nibble {
            PASSED_PAWN => {
                en_passant = Some(square ^ 8);
                (PieceKind::Pawn, square >= 32)
            }
            WHITE_UNMOVED_ROOK | BLACK_UNMOVED_ROOK => {
                rooks |= bit(square);
                (PieceKind::Rook, nibble == BLACK_UNMOVED_ROOK)
            }
            BLACK_KING_TO_MOVE => (PieceKind::King, true),
            _ => (PieceKind::of(nibble / 2), nibble % 2 == 1),
        };
        (square, kind as u8 + 8 * u8::from(black))
    });
    let black_to_move = pieces().any(|(_, nibble)| nibble == BLACK_KING_TO_MOVE);
    Ok(Board::new(plain, black_to_move)?.with_rights(rooks, en_passant))
}

/// Zigzag coding numbers the integers in the order 0, -1, 1, -2, 2 and so on, so that small ones have few bits.
fn from_zigzag(value: u16) -> i16 {
    (value >> 1) as i16 ^ -((value & 1) as i16)
}

fn to_zigzag(value: i16) -> u16 {
    ((value << 1) ^ (value >> 15)) as u16
}

/// The moves of one piece, in the order in which they are numbered.
struct Choices {
    targets: u64,
    /// 4 for a pawn that promotes, and otherwise 1.
    moves_per_target: u32,
    /// For a king, the rooks that it may castle with. They follow its targets.
    rooks: u64,
}

impl Choices {
    #[inline]
    fn of(board: &Board, from: u8) -> Self {
        let (kind, black) = (PieceKind::of(board.code(from)), board.black_to_move());
        let promotes = kind == PieceKind::Pawn && from / 8 == if black { 1 } else { 6 };
        let rooks = if kind == PieceKind::King { board.castling() & board.side(black) } else { 0 };
        Self { targets: board.targets(from), moves_per_target: if promotes { 4 } else { 1 }, rooks }
    }

    #[inline]
    fn count(&self) -> u32 {
        self.moves_per_target * (self.targets | self.rooks).count_ones()
    }

    #[inline]
    fn squares(&self) -> impl Iterator<Item = u8> {
        Squares(self.targets).chain(Squares(self.rooks))
    }
}

/// The bits that a choice among `count` takes.
#[inline]
fn choice_bits(count: u32) -> usize {
    (32 - count.saturating_sub(1).leading_zeros()) as usize
}

const CUT: &str = "the chunk is cut in the middle of a game";

/// A stream of bits, the highest of each byte first.
struct BitReader<'a> {
    bytes: &'a [u8],
    used: usize,
}

impl BitReader<'_> {
    /// Reads up to 8 bits.
    #[inline]
    fn read(&mut self, count: usize) -> Result<u32, &'static str> {
        let (first, skipped) = (self.used / 8, self.used % 8);
        self.used += count;
        let pair = [first, first + 1].map(|i| self.bytes.get(i).copied().unwrap_or(0));
        let value = u32::from(u16::from_be_bytes(pair) << skipped) >> (16 - count);
        if self.used <= 8 * self.bytes.len() { Ok(value) } else { Err(CUT) }
    }

    #[inline]
    fn read_move(&mut self, board: &Board) -> Result<Move, &'static str> {
        let pieces = board.side(board.black_to_move());
        let piece = self.read(choice_bits(pieces.count_ones()))?;
        let from = Squares(pieces).nth(piece as usize).ok_or("a move is of a piece that is not there")?;
        let choices = Choices::of(board, from);
        let choice = self.read(choice_bits(choices.count()))?;
        let to = choices
            .squares()
            .nth((choice / choices.moves_per_target) as usize)
            .ok_or("a move is not one that its piece has")?;
        Ok(board.move_between(from, to, choice as u8 & 3))
    }

    /// Groups of four bits, the lowest first, each after a bit that says whether another follows.
    #[inline]
    fn read_number(&mut self) -> Result<u16, &'static str> {
        let mut number = 0;
        for shift in [0, 4, 8, 12] {
            let group = self.read(5)? as u16;
            number |= (group & 15) << shift;
            if group < 16 {
                return Ok(number);
            }
        }
        Err("a score has more than 16 bits")
    }
}

/// What writing a chain has to remember from one ply to the next.
#[derive(Debug, Default)]
pub(super) struct ChainEncoder {
    last_score: i16,
    /// The unused bits of the last byte.
    free_bits: usize,
}

impl ChainEncoder {
    /// Adds a ply to the chain in `out`, which it starts if that is empty.
    pub fn encode(&mut self, entry: &FileEntry<'_>, played: Move, out: &mut Vec<u8>) {
        if out.is_empty() {
            self.free_bits = 0;
            encode_stem(entry, played, out);
        } else {
            let further_plies = u16::from_be_bytes([out[STEM - 2], out[STEM - 1]]) + 1;
            out[STEM - 2..STEM].copy_from_slice(&further_plies.to_be_bytes());
            self.write_move(&entry.board(), played, out);
            self.write_number(to_zigzag(entry.score().wrapping_add(self.last_score)), out);
        }
        self.last_score = entry.score();
    }

    /// The inverse of [`BitReader::read_move`].
    fn write_move(&mut self, board: &Board, played: Move, out: &mut Vec<u8>) {
        let pieces = board.side(board.black_to_move());
        let piece = (pieces & (bit(played.from) - 1)).count_ones();
        self.write(piece, choice_bits(pieces.count_ones()), out);

        let choices = Choices::of(board, played.from);
        let target = choices.squares().take_while(|&square| square != played.to).count() as u32;
        let choice = target * choices.moves_per_target + u32::from(played.promotion_number());
        self.write(choice, choice_bits(choices.count()), out);
    }

    /// The inverse of [`BitReader::read_number`].
    fn write_number(&mut self, number: u16, out: &mut Vec<u8>) {
        let mut number = u32::from(number);
        while number >= 16 {
            self.write(16 | (number & 15), 5, out);
            number >>= 4;
        }
        self.write(number, 5, out);
    }

    fn write(&mut self, value: u32, count: usize, out: &mut Vec<u8>) {
        for shift in (0..count).rev() {
            if self.free_bits == 0 {
                out.push(0);
                self.free_bits = 8;
            }
            self.free_bits -= 1;
            *out.last_mut().expect("a byte was pushed") |= ((value >> shift & 1) as u8) << self.free_bits;
        }
    }
}

fn encode_stem(entry: &FileEntry<'_>, played: Move, out: &mut Vec<u8>) {
    let board = entry.board();
    encode_board(&board, out);
    let result_and_ply = to_zigzag(entry.outcome() as i16 - 1) << 14 | board.ply().min(MAX_PLY) as u16;
    let further_plies = 0;
    for field in [encode_move(played), to_zigzag(entry.score()), result_and_ply, board.halfmove_clock(), further_plies]
    {
        out.extend(field.to_be_bytes());
    }
}

fn encode_board(board: &Board, out: &mut Vec<u8>) {
    let nibble = |square| {
        let (code, black) = (board.code(square), board.code(square) >= 8);
        match PieceKind::of(code) {
            PieceKind::Pawn if board.en_passant() == Some(square ^ 8) => PASSED_PAWN,
            PieceKind::Rook if board.castling() & bit(square) != 0 => WHITE_UNMOVED_ROOK + u8::from(black),
            PieceKind::King if black && board.black_to_move() => BLACK_KING_TO_MOVE,
            kind => 2 * kind as u8 + u8::from(black),
        }
    };
    out.extend(board.occupied().to_be_bytes());
    out.extend(pack(board.occupied(), nibble));
}
