//! Which positions of a file to train on.

use serde::{Deserialize, Serialize};

use super::{FileEntry, Format};
use crate::GameResult;
use crate::chess::Move;

/// Rules for leaving positions out. A rule that is `None` is off, until [`or`](Self::or) gives it a value.
///
/// A rule that needs what a format lacks, such as the move, keeps the position. A position
/// [without a score](FileEntry::is_unscored) is always left out. It is read from TOML with the names of its fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Filter {
    /// The earliest ply to keep.
    pub min_ply: Option<u32>,
    /// The latest ply to keep.
    pub max_ply: Option<u32>,
    /// The fewest pieces to keep, with the kings.
    pub min_pieces: Option<usize>,
    /// The largest size of a score to keep.
    pub max_score: Option<u16>,
    /// The furthest that a score may lean away from the outcome: below 0 in a win, above it in a loss, or either way in
    /// a draw.
    pub max_score_error: Option<u16>,
    /// Whether to leave out positions with the mover in check.
    pub skip_checks: Option<bool>,
    /// Whether to leave out positions where a capture or a promotion was played.
    pub skip_tactical: Option<bool>,
    /// Whether to leave out positions where castling was played.
    pub skip_castling: Option<bool>,
}

impl Filter {
    /// What bullet uses for the format. Files of single positions are taken to be filtered already.
    ///
    /// | | `min_ply` | `min_pieces` | `max_score` | Skips |
    /// |---|---|---|---|---|
    /// | viriformat | 16 | 4 | 31,338 | checks, tactical moves |
    /// | binpack | 16 | | 10,000 | checks, tactical moves, castling |
    pub fn usual(format: Format) -> Self {
        let quiet = Self { min_ply: Some(16), skip_checks: Some(true), skip_tactical: Some(true), ..Self::default() };
        match format {
            Format::Viri => Self { min_pieces: Some(4), max_score: Some(31_338), ..quiet },
            Format::Binpack => Self { max_score: Some(10_000), skip_castling: Some(true), ..quiet },
            Format::Bullet | Format::Marlin | Format::Text => Self::default(),
        }
    }

    /// These rules, and those of `other` where these are `None`.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self {
            min_ply: self.min_ply.or(other.min_ply),
            max_ply: self.max_ply.or(other.max_ply),
            min_pieces: self.min_pieces.or(other.min_pieces),
            max_score: self.max_score.or(other.max_score),
            max_score_error: self.max_score_error.or(other.max_score_error),
            skip_checks: self.skip_checks.or(other.skip_checks),
            skip_tactical: self.skip_tactical.or(other.skip_tactical),
            skip_castling: self.skip_castling.or(other.skip_castling),
        }
    }

    /// Whether the entry passes every rule.
    #[inline]
    pub fn keeps(&self, entry: &FileEntry<'_>) -> bool {
        self.keeps_score(entry) && self.keeps_phase(entry) && self.keeps_tactics(entry)
    }

    #[inline]
    fn keeps_score(&self, entry: &FileEntry<'_>) -> bool {
        let score = i32::from(entry.score());
        let score_error = || match entry.outcome() {
            GameResult::Loss => score,
            GameResult::Draw => score.abs(),
            GameResult::Win => -score,
        };
        !entry.is_unscored()
            && self.max_score.is_none_or(|max| score.abs() <= max.into())
            && self.max_score_error.is_none_or(|max| score_error() <= max.into())
    }

    #[inline]
    fn keeps_phase(&self, entry: &FileEntry<'_>) -> bool {
        self.min_ply.zip(entry.ply()).is_none_or(|(min, ply)| ply >= min)
            && self.max_ply.zip(entry.ply()).is_none_or(|(max, ply)| ply <= max)
            && self.min_pieces.is_none_or(|min| entry.piece_count() >= min)
    }

    /// These rules cost the most, so they come last.
    #[inline]
    fn keeps_tactics(&self, entry: &FileEntry<'_>) -> bool {
        if self.skip_tactical == Some(true) && entry.is_tactical() {
            return false;
        }
        if self.skip_castling == Some(true) && entry.played_move().is_some_and(Move::is_castling) {
            return false;
        }
        self.skip_checks != Some(true) || !entry.board().in_check()
    }
}
