//! Chess: positions, boards and moves, and the usual features.
//!
//! A square is a number: a1 is 0, h1 is 7 and h8 is 63.

mod attacks;
mod board;
mod fen;
mod inputs;
mod moves;
mod piece_kind;
mod position;

pub(crate) use self::attacks::{Squares, bit};
pub use self::board::Board;
pub use self::inputs::{Chess768, KingBuckets, MaterialBuckets};
pub use self::moves::Move;
pub(crate) use self::moves::MoveKind;
pub use self::piece_kind::PieceKind;
pub use self::position::{Piece, Position};
pub(crate) use self::position::{pack, unpack};
