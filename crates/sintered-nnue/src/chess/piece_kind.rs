//! The kinds of chess piece.

/// The six kinds of piece, numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum PieceKind {
    Pawn,
    Knight,
    Bishop,
    Rook,
    Queen,
    King,
}

impl PieceKind {
    pub(crate) const ALL: [Self; 6] = [Self::Pawn, Self::Knight, Self::Bishop, Self::Rook, Self::Queen, Self::King];

    /// The kind in the low three bits of a piece's code.
    #[inline]
    pub(crate) fn of(code: u8) -> Self {
        Self::ALL[usize::from(code & 7).min(5)]
    }
}
