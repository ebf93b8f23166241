//! Moves, and replaying them with every rule checked, since they come from files.

use std::fmt;

use super::attacks::{END_RANKS, Squares, attacks, bit, span, square_name};
use super::{Board, PieceKind};
use crate::error::ensure;

/// A move. It is displayed as in UCI, and in castling the king moves onto its rook.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Move {
    pub(crate) from: u8,
    pub(crate) to: u8,
    pub(crate) kind: MoveKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MoveKind {
    Plain,
    EnPassant,
    Castling,
    /// 0 to 3 stand for knight, bishop, rook and queen.
    Promotion(u8),
}

impl Move {
    /// The square that it leaves.
    pub fn from(self) -> usize {
        self.from.into()
    }

    /// The square that it reaches.
    pub fn to(self) -> usize {
        self.to.into()
    }

    /// What the pawn becomes, if it is a promotion.
    pub fn promotion(self) -> Option<PieceKind> {
        if let MoveKind::Promotion(piece) = self.kind { Some(PieceKind::of(piece + 1)) } else { None }
    }

    /// Whether it is castling.
    pub fn is_castling(self) -> bool {
        self.kind == MoveKind::Castling
    }

    /// The number in [`MoveKind::Promotion`], or 0 for another move.
    #[inline]
    pub(crate) fn promotion_number(self) -> u8 {
        if let MoveKind::Promotion(piece) = self.kind { piece } else { 0 }
    }
}

impl fmt::Display for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let promotion = self.promotion().map_or("", |kind| ["p", "n", "b", "r", "q", "k"][kind as usize]);
        write!(f, "{}{}{promotion}", square_name(self.from), square_name(self.to))
    }
}

impl Board {
    /// Whether the move takes a piece, or promotes a pawn.
    #[inline]
    pub(crate) fn is_tactical(&self, played: Move) -> bool {
        matches!(played.kind, MoveKind::Promotion(_) | MoveKind::EnPassant)
            || self.side(!self.black) & bit(played.to) != 0
    }

    /// Where the mover's piece on `from` could go if checks did not matter, leaving castling aside.
    #[inline]
    pub(crate) fn targets(&self, from: u8) -> u64 {
        let (kind, black, occupied) = (PieceKind::of(self.code(from)), self.black, self.occupied());
        let attacked = attacks(kind, black, from, occupied);
        if kind != PieceKind::Pawn {
            return attacked & !self.side(black);
        }
        let push = |set: u64| (if black { set >> 8 } else { set << 8 }) & !occupied;
        let third_rank = if black { 0xff << 40 } else { 0xff << 16 };
        let single_push = push(bit(from));
        let double_push = push(single_push & third_rank);
        let captures = attacked & (self.side(!black) | self.en_passant.map_or(0, bit));
        single_push | double_push | captures
    }

    /// The move between these squares. If it is a promotion, the piece is that of [`MoveKind::Promotion`].
    #[inline]
    pub(crate) fn move_between(&self, from: u8, to: u8, piece: u8) -> Move {
        let kind = match PieceKind::of(self.code(from)) {
            PieceKind::Pawn if bit(to) & END_RANKS != 0 => MoveKind::Promotion(piece),
            PieceKind::Pawn if self.en_passant == Some(to) => MoveKind::EnPassant,
            PieceKind::King if self.castling & self.side(self.black) & bit(to) != 0 => MoveKind::Castling,
            _ => MoveKind::Plain,
        };
        Move { from, to, kind }
    }

    /// Whether the move follows every rule but that it must not leave the king in check.
    #[inline]
    fn is_pseudo_legal(&self, played: Move) -> bool {
        let Move { from, to, kind } = played;
        let moves_own_piece = self.side(self.black) & bit(from) != 0;
        if !moves_own_piece || self.move_between(from, to, played.promotion_number()) != played {
            return false;
        }
        match kind {
            MoveKind::Castling => self.can_castle(from, to),
            // No move takes a king.
            _ => self.targets(from) & !self.kind(PieceKind::King) & bit(to) != 0,
        }
    }

    /// The board after a move, or why the move is illegal.
    #[inline]
    pub(crate) fn after(&self, played: Move) -> Result<Self, String> {
        ensure!(self.is_pseudo_legal(played), "the move {played} is illegal in {self}");
        let (Move { from, to, kind }, black) = (played, self.black);

        let (mut next, code) = (self.clone(), self.code(from));
        next.clear(from);
        next.clear(if kind == MoveKind::EnPassant { to ^ 8 } else { to });
        match kind {
            MoveKind::Plain | MoveKind::EnPassant => next.put(to, code),
            MoveKind::Promotion(piece) => next.put(to, code + 1 + piece),
            MoveKind::Castling => {
                let [king, rook] = castled(from, to);
                next.put(king, code);
                next.put(rook, self.code(to));
            }
        }
        ensure!(!next.in_check(), "the move {played} leaves the king in check in {self}");

        let moved = PieceKind::of(code);
        let lost_by_king = if moved == PieceKind::King { self.side(black) } else { 0 };
        next.castling &= !(bit(from) | bit(to) | lost_by_king);
        let resets_clock = moved == PieceKind::Pawn || self.is_tactical(played);
        next.clock = if resets_clock { 0 } else { self.clock.saturating_add(1) };
        next.ply += 1;
        next.black = !black;
        let is_double_push = moved == PieceKind::Pawn && from.abs_diff(to) == 16;
        let passed_square = to ^ 8;
        next.en_passant = (is_double_push && next.can_take_en_passant(passed_square)).then_some(passed_square);
        Ok(next)
    }

    fn can_castle(&self, king: u8, rook: u8) -> bool {
        let [king_to, rook_to] = castled(king, rook);
        let others = self.occupied() ^ bit(king) ^ bit(rook);
        let is_clear = others & (span(king, king_to) | span(rook, rook_to)) == 0;
        let is_attacked = |square| self.attacked(square, !self.black, self.occupied());
        is_clear && !Squares(span(king, king_to)).any(is_attacked)
    }
}

/// Where a king and a rook end up.
fn castled(king: u8, rook: u8) -> [u8; 2] {
    let files = if rook < king { [2, 3] } else { [6, 5] };
    files.map(|file| king & 56 | file)
}
