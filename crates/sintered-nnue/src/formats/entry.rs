//! A position as its file has it, which may be more than training needs.

use std::borrow::Cow;
use std::fmt;

use crate::chess::{Board, Move, Position};
use crate::{GameResult, Sample};

/// A labelled position of a file, with its move and its rights if the format has them.
///
/// It is displayed as a line of the text format.
#[derive(Clone, Copy, Debug)]
pub struct FileEntry<'a> {
    board: StoredBoard<'a>,
    played: Option<Move>,
    score: i16,
    outcome: GameResult,
}

#[derive(Clone, Copy, Debug)]
enum StoredBoard<'a> {
    Packed(&'a Position),
    Whole(&'a Board),
}

/// A board with White's score and outcome, as text and marlinformat hold it.
pub(super) struct LabelledBoard {
    pub board: Board,
    pub whites_score: i16,
    pub whites_outcome: GameResult,
}

impl LabelledBoard {
    #[inline]
    pub fn entry(&self) -> FileEntry<'_> {
        FileEntry::for_white(&self.board, None, self.whites_score, self.whites_outcome)
    }
}

impl<'a> FileEntry<'a> {
    /// A board with a score and an outcome, both for its side to move.
    pub fn new(board: &'a Board, score: i16, outcome: GameResult) -> Self {
        Self::played(board, None, score, outcome)
    }

    #[inline]
    pub(crate) fn played(board: &'a Board, played: Option<Move>, score: i16, outcome: GameResult) -> Self {
        Self { board: StoredBoard::Whole(board), played, score, outcome }
    }

    /// As [`played`](Self::played), with a score and an outcome that are White's.
    #[inline]
    pub(super) fn for_white(board: &'a Board, played: Option<Move>, score: i16, outcome: GameResult) -> Self {
        let (score, outcome) = negated_if(board.black_to_move(), score, outcome);
        Self::played(board, played, score, outcome)
    }

    /// The score and the outcome for White.
    pub(super) fn whites_labels(&self) -> (i16, GameResult) {
        negated_if(matches!(self.board, StoredBoard::Whole(board) if board.black_to_move()), self.score, self.outcome)
    }

    /// What a network is trained on.
    #[inline]
    pub fn position(&self) -> Position {
        match self.board {
            StoredBoard::Packed(position) => *position,
            StoredBoard::Whole(board) => Position::new(board, self.score, self.outcome),
        }
    }

    /// The board. From bulletformat, the mover is White.
    #[inline]
    pub fn board(&self) -> Cow<'a, Board> {
        match self.board {
            StoredBoard::Packed(position) => Cow::Owned(position.board()),
            StoredBoard::Whole(board) => Cow::Borrowed(board),
        }
    }

    /// The score in centipawns, for the side to move.
    #[inline]
    pub fn score(&self) -> i16 {
        self.score
    }

    /// How the game ended, for the side to move.
    #[inline]
    pub fn outcome(&self) -> GameResult {
        self.outcome
    }

    /// The move that was played here. Only viriformat and binpack have it.
    #[inline]
    pub fn played_move(&self) -> Option<Move> {
        self.played
    }

    /// How many moves the two sides have made in all. bulletformat does not have it.
    #[inline]
    pub fn ply(&self) -> Option<u32> {
        match self.board {
            StoredBoard::Packed(_) => None,
            StoredBoard::Whole(board) => Some(board.ply()),
        }
    }

    /// How many pieces there are, with the kings.
    #[inline]
    pub fn piece_count(&self) -> usize {
        match self.board {
            StoredBoard::Packed(position) => position.piece_count(),
            StoredBoard::Whole(board) => board.occupied().count_ones() as usize,
        }
    }

    /// Whether the move that was played is a capture or a promotion.
    #[inline]
    pub fn is_tactical(&self) -> bool {
        self.played.is_some_and(|played| self.board().is_tactical(played))
    }

    /// Whether the score is 32002 or its negative, which Stockfish's data has where there is none.
    #[inline]
    pub fn is_unscored(&self) -> bool {
        self.score.unsigned_abs() == 32002
    }
}

/// Turns a score and an outcome from White's side to the mover's, or back, which differ if Black is to move.
#[inline]
fn negated_if(black: bool, score: i16, outcome: GameResult) -> (i16, GameResult) {
    if black { (score.saturating_neg(), outcome.flipped()) } else { (score, outcome) }
}

impl<'a> From<&'a Position> for FileEntry<'a> {
    #[inline]
    fn from(position: &'a Position) -> Self {
        Self {
            board: StoredBoard::Packed(position),
            played: None,
            score: position.centipawns(),
            outcome: position.outcome(),
        }
    }
}

impl fmt::Display for FileEntry<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (score, outcome) = self.whites_labels();
        write!(f, "{} | {score} | {:.1}", self.board(), outcome.points())
    }
}

/// A line of the text format, with the mover as White.
impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&FileEntry::from(self), f)
    }
}

impl fmt::Debug for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Position({self})")
    }
}
