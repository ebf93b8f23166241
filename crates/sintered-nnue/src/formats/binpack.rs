//! Stockfish's binpack: chunks of chains. A chain is a board, and then a few bits for each further ply.
//!
//! A move is stored as two choices: which of the mover's pieces, and which of that piece's targets.

use sintered::Result;

use super::{Entry, Fault, InputFile, MAX_GAME};
use crate::GameResult;
use crate::chess::{Board, Move, MoveKind, PieceKind, Squares, bit, pack, unpack};

pub(super) const MAGIC: &[u8; 4] = b"BINP";
/// The bytes of a chain before its bits.
const STEM: usize = 34;
const MAX_PLY: u32 = (1 << 14) - 1;

// Below these, a nibble is `2 * kind + is_black`.
const PASSED_PAWN: u8 = 12;
const WHITE_UNMOVED_ROOK: u8 = 13;
const BLACK_UNMOVED_ROOK: u8 = 14;
const BLACK_KING_TO_MOVE: u8 = 15;

/// Replays the next chain, and gives its bytes. The cursor's context is the end of the chunk.
pub(super) fn read(input: &mut InputFile, visit: impl FnMut(&Entry<'_>)) -> Result<Option<&[u8]>> {
    while input.cursor.offset == input.cursor.context {
        let header = input.peek(8)?;
        let length = match header.split_first_chunk() {
            Some((MAGIC, &[a, b, c, d])) => u64::from(u32::from_le_bytes([a, b, c, d])),
            Some((MAGIC, _)) => return Err(input.error_at(0, "the file is cut in a chunk's header")),
            _ if header.is_empty() => return Ok(None),
            _ => return Err(input.error_at(0, "a chunk must start with BINP")),
        };
        let end = input.cursor.offset + 8 + length;
        if let Some(size) = input.size().filter(|&size| size < end) {
            return Err(input
                .error_at(0, format_args!("the file is cut: this chunk ends at byte {end}, and the file at {size}")));
        }
        input.take(8);
        input.cursor.context = end;
    }
    let left = input.cursor.context.saturating_sub(input.cursor.offset).min(MAX_GAME as u64);
    match decode(input.peek(left as usize)?, visit) {
        Ok(length) => Ok(Some(input.take(length))),
        Err((at, cause)) => Err(input.error_at(at, cause)),
    }
}

fn decode(bytes: &[u8], mut visit: impl FnMut(&Entry<'_>)) -> Result<usize, Fault> {
    let (stem, rest) = bytes.split_first_chunk::<STEM>().ok_or((0, CUT.to_owned()))?;
    let [code, score, mixed, clock, plies] =
        std::array::from_fn(|i| u16::from_be_bytes([stem[24 + 2 * i], stem[25 + 2 * i]]));
    let mut board = decode_board(stem).map_err(|cause| (0, cause))?.with_counters(clock, u32::from(mixed) & MAX_PLY);
    let outcome = [GameResult::Draw, GameResult::Loss, GameResult::Win].get(usize::from(mixed >> 14));
    let (mut outcome, mut score) =
        (*outcome.ok_or((28, "the result is -2, not -1, 0 or 1".to_owned()))?, from_zigzag(score));
    if (code, plies) == (0, 0) {
        visit(&Entry::played(&board, None, score, outcome));
        return Ok(STEM);
    }
    let kinds = [MoveKind::Plain, MoveKind::Promotion(code as u8 & 3), MoveKind::Castling, MoveKind::EnPassant];
    let mut played = Move { from: (code >> 8) as u8 & 63, to: code as u8 >> 2, kind: kinds[usize::from(code >> 14)] };

    let (mut bits, mut at) = (Bits { bytes: rest, used: 0 }, 24);
    for left in (0..=plies).rev() {
        let next = board.after(played).map_err(|cause| (at, cause))?;
        visit(&Entry::played(&board, Some(played), score, outcome));
        if left > 0 {
            (board, outcome, at) = (next, outcome.flipped(), STEM + bits.used / 8);
            played = bits.read_move(&board).map_err(|cause| (at, cause.to_owned()))?;
            score = from_zigzag(bits.read_number().map_err(|cause| (at, cause.to_owned()))?).wrapping_sub(score);
        }
    }
    Ok(STEM + bits.used.div_ceil(8))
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
    Ok(Board::new(plain, pieces().any(|(_, nibble)| nibble == BLACK_KING_TO_MOVE))?.with_rights(rooks, en_passant))
}

fn from_zigzag(value: u16) -> i16 {
    (value >> 1) as i16 ^ -((value & 1) as i16)
}

fn to_zigzag(value: i16) -> u16 {
    (value << 1 ^ value >> 15) as u16
}

/// The moves of one piece, in the order in which they are numbered.
struct Choices {
    targets: u64,
    /// 4 for a pawn that promotes, and otherwise 1.
    each: u32,
    /// For a king, the rooks that it may castle with. They follow its targets.
    rooks: u64,
}

impl Choices {
    #[inline]
    fn of(board: &Board, from: u8) -> Self {
        let (kind, black) = (PieceKind::of(board.code(from)), board.black_to_move());
        let promotes = kind == PieceKind::Pawn && from / 8 == if black { 1 } else { 6 };
        let rooks = if kind == PieceKind::King { board.castling() & board.side(black) } else { 0 };
        Self { targets: board.targets(from), each: if promotes { 4 } else { 1 }, rooks }
    }

    #[inline]
    fn count(&self) -> u32 {
        self.each * (self.targets | self.rooks).count_ones()
    }

    #[inline]
    fn squares(&self) -> impl Iterator<Item = u8> {
        Squares(self.targets).chain(Squares(self.rooks))
    }
}

/// The bits that a choice among `count` takes.
#[inline]
fn width(count: u32) -> usize {
    (32 - count.saturating_sub(1).leading_zeros()) as usize
}

const CUT: &str = "the chunk is cut in the middle of a game";

/// A stream of bits, the highest of each byte first.
struct Bits<'a> {
    bytes: &'a [u8],
    used: usize,
}

impl Bits<'_> {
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
        let piece = self.read(width(pieces.count_ones()))?;
        let from = Squares(pieces).nth(piece as usize).ok_or("a move is of a piece that is not there")?;
        let choices = Choices::of(board, from);
        let choice = self.read(width(choices.count()))?;
        let to =
            choices.squares().nth((choice / choices.each) as usize).ok_or("a move is not one that its piece has")?;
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
pub(super) struct Encoder {
    score: i16,
    /// The unused bits of the last byte.
    free: usize,
}

impl Encoder {
    /// Adds a ply to the chain in `out`, which it starts if that is empty.
    pub fn encode(&mut self, entry: &Entry<'_>, played: Move, out: &mut Vec<u8>) {
        let (board, previous) = (entry.board(), std::mem::replace(&mut self.score, entry.score()));
        let piece = if let MoveKind::Promotion(piece) = played.kind { piece } else { 0 };
        if out.is_empty() {
            self.free = 0;
            encode_board(&board, out);
            let kinds = [MoveKind::Plain, MoveKind::Promotion(piece), MoveKind::Castling, MoveKind::EnPassant];
            let kind = kinds.iter().take_while(|&&kind| kind != played.kind).count() as u16;
            let code = kind << 14 | u16::from(played.from) << 8 | u16::from(played.to << 2 | piece);
            let mixed = to_zigzag(entry.outcome() as i16 - 1) << 14 | board.ply().min(MAX_PLY) as u16;
            out.extend(
                [code, to_zigzag(self.score), mixed, board.halfmove_clock(), 0].map(u16::to_be_bytes).as_flattened(),
            );
            return;
        }
        let plies = u16::from_be_bytes([out[STEM - 2], out[STEM - 1]]) + 1;
        out[STEM - 2..STEM].copy_from_slice(&plies.to_be_bytes());

        let (pieces, choices) = (board.side(board.black_to_move()), Choices::of(&board, played.from));
        self.write((pieces & (bit(played.from) - 1)).count_ones(), width(pieces.count_ones()), out);
        let target = choices.squares().take_while(|&square| square != played.to).count() as u32;
        self.write(target * choices.each + u32::from(piece), width(choices.count()), out);
        let mut number = u32::from(to_zigzag(self.score.wrapping_add(previous)));
        while number >= 16 {
            self.write(16 | number & 15, 5, out);
            number >>= 4;
        }
        self.write(number, 5, out);
    }

    fn write(&mut self, value: u32, count: usize, out: &mut Vec<u8>) {
        for place in (0..count).rev() {
            if self.free == 0 {
                out.push(0);
                self.free = 8;
            }
            self.free -= 1;
            *out.last_mut().expect("a byte was pushed") |= ((value >> place & 1) as u8) << self.free;
        }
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
