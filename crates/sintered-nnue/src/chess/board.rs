//! A whole board, with the rights and counters that replaying a game needs.

use super::PieceKind::{self, Bishop, King, Knight, Pawn, Queen, Rook};
use super::attacks::{END_RANKS, Squares, attacks, bit, home_rank};
use crate::error::ensure;

/// The code of a square without a piece.
const EMPTY: u8 = 0xff;

/// A board of chess or Chess960. It is parsed from a FEN, and displayed as one.
///
/// The counters of a FEN may be left out, and so may its rights. A right that cannot be used, such as castling without
/// a rook, is dropped.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Board {
    /// White's squares and Black's.
    sides: [u64; 2],
    /// The squares of each [`PieceKind`].
    kinds: [u64; 6],
    /// The *code* of the piece on each square, which is its kind, plus 8 for Black.
    codes: [u8; 64],
    /// Whether it is Black's move.
    pub(super) black: bool,
    /// The rooks that may castle.
    pub(super) castling: u64,
    /// Set only when the capture is legal.
    pub(super) en_passant: Option<u8>,
    pub(super) clock: u16,
    pub(super) ply: u32,
}

impl Board {
    /// Whether it is Black's move.
    #[inline]
    pub fn black_to_move(&self) -> bool {
        self.black
    }

    /// How many moves the two sides have made in all.
    pub fn ply(&self) -> u32 {
        self.ply
    }

    /// The plies since the last capture or pawn move.
    pub fn halfmove_clock(&self) -> u16 {
        self.clock
    }

    /// Whether the side to move is in check.
    #[inline]
    pub fn in_check(&self) -> bool {
        self.attacked(self.king(self.black), !self.black, self.occupied())
    }

    /// From squares and codes, with no rights.
    pub(crate) fn new(pieces: impl Iterator<Item = (u8, u8)>, black: bool) -> Result<Self, String> {
        let board = Self::unchecked(pieces, black);
        let count = board.occupied().count_ones();
        ensure!(count <= 32, "there are {count} pieces, but a position has at most 32");
        for (side, name) in board.sides.into_iter().zip(["White", "Black"]) {
            let kings = (side & board.kind(King)).count_ones();
            ensure!(kings == 1, "{name} has {kings} kings");
        }
        ensure!(board.kind(Pawn) & END_RANKS == 0, "a pawn is on the first or last rank");
        Ok(board)
    }

    pub(super) fn unchecked(pieces: impl Iterator<Item = (u8, u8)>, black: bool) -> Self {
        let mut board = Self {
            sides: [0; 2],
            kinds: [0; 6],
            codes: [EMPTY; 64],
            black,
            castling: 0,
            en_passant: None,
            clock: 0,
            ply: black.into(),
        };
        pieces.for_each(|(square, code)| board.put(square, code));
        board
    }

    /// Gives it those of the rights that can be used.
    pub(crate) fn with_rights(mut self, rooks: u64, en_passant: Option<u8>) -> Self {
        self.castling = 0;
        for black in [false, true] {
            let king_is_home = bit(self.king(black)) & home_rank(black) != 0;
            if king_is_home {
                let [long, short] = self.outermost_rooks(black, rooks);
                self.castling |= long.map_or(0, bit) | short.map_or(0, bit);
            }
        }
        self.en_passant = en_passant.filter(|&square| self.can_take_en_passant(square));
        self
    }

    /// Of one side's rooks on its home rank that are in the set `among`, the outermost on the queen's wing and the
    /// outermost on the king's.
    pub(super) fn outermost_rooks(&self, black: bool, among: u64) -> [Option<u8>; 2] {
        let rooks = among & self.side(black) & self.kind(Rook) & home_rank(black);
        let left_of_king = bit(self.king(black)) - 1;
        [Squares(rooks & left_of_king).next(), Squares(rooks & !left_of_king).last()]
    }

    pub(crate) fn with_counters(self, clock: u16, ply: u32) -> Self {
        Self { clock, ply, ..self }
    }

    /// As [`with_counters`](Self::with_counters), with a move number that starts at 1.
    pub(crate) fn with_move_number(self, clock: u16, number: u16) -> Self {
        let ply = 2 * u32::from(number.saturating_sub(1)) + u32::from(self.black);
        self.with_counters(clock, ply)
    }

    pub(crate) fn move_number(&self) -> u16 {
        (self.ply / 2 + 1).try_into().unwrap_or(u16::MAX)
    }

    #[inline]
    pub(crate) fn occupied(&self) -> u64 {
        self.sides[0] | self.sides[1]
    }

    #[inline]
    pub(crate) fn side(&self, black: bool) -> u64 {
        self.sides[usize::from(black)]
    }

    #[inline]
    pub(crate) fn kind(&self, kind: PieceKind) -> u64 {
        self.kinds[kind as usize]
    }

    /// The code of the piece on an occupied square.
    #[inline]
    pub(crate) fn code(&self, square: u8) -> u8 {
        self.codes[usize::from(square & 63)]
    }

    #[inline]
    pub(crate) fn king(&self, black: bool) -> u8 {
        (self.side(black) & self.kind(King)).trailing_zeros() as u8
    }

    pub(crate) fn castling(&self) -> u64 {
        self.castling
    }

    pub(crate) fn en_passant(&self) -> Option<u8> {
        self.en_passant
    }

    #[inline]
    pub(super) fn put(&mut self, square: u8, code: u8) {
        self.sides[usize::from(code >= 8)] |= bit(square);
        self.kinds[PieceKind::of(code) as usize] |= bit(square);
        self.codes[usize::from(square & 63)] = code;
    }

    /// Empties a square, which may be empty already.
    #[inline]
    pub(super) fn clear(&mut self, square: u8) {
        self.sides.iter_mut().chain(&mut self.kinds).for_each(|set| *set &= !bit(square));
        self.codes[usize::from(square & 63)] = EMPTY;
    }

    /// Whether a piece of that side attacks the square, if only `occupied` were on the board.
    #[inline]
    pub(super) fn attacked(&self, square: u8, by_black: bool, occupied: u64) -> bool {
        // Attacks are symmetric: a piece attacks the square if one of its kind on that square would attack it.
        let attackers = |kind, pieces| attacks(kind, !by_black, square, occupied) & pieces;
        let queens = self.kind(Queen);
        let steppers =
            attackers(Pawn, self.kind(Pawn)) | attackers(Knight, self.kind(Knight)) | attackers(King, self.kind(King));
        let sliders = attackers(Bishop, self.kind(Bishop) | queens) | attackers(Rook, self.kind(Rook) | queens);
        (steppers | sliders) & self.side(by_black) & occupied != 0
    }

    /// Whether the side to move has a legal capture en passant onto this square.
    pub(super) fn can_take_en_passant(&self, square: u8) -> bool {
        let (black, pawns) = (self.black, self.kind(Pawn));
        // On the third and the sixth rank, `^ 8` is one step the way that the pawn went.
        let victim = bit(square ^ 8);
        let is_on_its_rank = square / 8 == if black { 2 } else { 5 };
        let is_empty = self.occupied() & bit(square) == 0;
        let has_victim = victim & pawns & self.side(!black) != 0;
        if !(is_on_its_rank && is_empty && has_victim) {
            return false;
        }
        let mut takers = Squares(attacks(Pawn, !black, square, 0) & pawns & self.side(black));
        takers.any(|from| {
            let occupied_after = self.occupied() ^ bit(from) ^ victim ^ bit(square);
            !self.attacked(self.king(black), !black, occupied_after)
        })
    }
}
