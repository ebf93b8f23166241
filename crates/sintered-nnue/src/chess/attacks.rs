//! Bitboards, which are sets of squares with a bit for each, and the squares that a piece attacks.

use cozy_chess::{BitBoard, Color, Square};

use super::PieceKind;

/// The first and the last rank.
pub(super) const END_RANKS: u64 = 0xff00_0000_0000_00ff;

/// The squares of a set, in ascending order.
pub(crate) struct Squares(pub u64);

impl Iterator for Squares {
    type Item = u8;

    #[inline]
    fn next(&mut self) -> Option<u8> {
        if self.0 == 0 {
            return None;
        }
        let square = self.0.trailing_zeros() as u8;
        self.0 &= self.0 - 1;
        Some(square)
    }
}

/// The set of one square.
#[inline]
pub(crate) fn bit(square: u8) -> u64 {
    1 << (square & 63)
}

#[inline]
pub(super) fn home_rank(black: bool) -> u64 {
    if black { 0xff << 56 } else { 0xff }
}

/// The squares of one rank from `a` to `b`, with both.
pub(super) fn span(a: u8, b: u8) -> u64 {
    (u64::MAX << a.min(b)) & (u64::MAX >> (63 - a.max(b)))
}

pub(super) fn square_name(square: u8) -> String {
    format!("{}{}", char::from(b'a' + square % 8), square / 8 + 1)
}

/// The squares that a piece on `from` attacks, whoever is on them.
#[inline]
pub(super) fn attacks(kind: PieceKind, black: bool, from: u8, occupied: u64) -> u64 {
    let (from, occupied) = (Square::index(usize::from(from & 63)), BitBoard(occupied));
    let set = match kind {
        PieceKind::Pawn => cozy_chess::get_pawn_attacks(from, if black { Color::Black } else { Color::White }),
        PieceKind::Knight => cozy_chess::get_knight_moves(from),
        PieceKind::Bishop => cozy_chess::get_bishop_moves(from, occupied),
        PieceKind::Rook => cozy_chess::get_rook_moves(from, occupied),
        PieceKind::Queen => cozy_chess::get_bishop_moves(from, occupied) | cozy_chess::get_rook_moves(from, occupied),
        PieceKind::King => cozy_chess::get_king_moves(from),
    };
    set.0
}
