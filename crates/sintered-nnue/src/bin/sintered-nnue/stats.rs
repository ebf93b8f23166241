//! What `data stats` counts.

use std::io::{self, Write};

use sintered_nnue::OutputBuckets;
use sintered_nnue::chess::{KingBuckets, MaterialBuckets};
use sintered_nnue::formats::FileEntry;

pub struct Stats {
    material: MaterialBuckets,
    kings: Option<KingBuckets>,
    pub games: Option<u64>,
    positions: u64,
    kept: u64,
    outcomes: [u64; 3],
    unscored: u64,
    score_sum: i128,
    /// Of the positions that have a score.
    score_range: Option<(i16, i16)>,
    checks: u64,
    by_material: Vec<u64>,
    by_king: Vec<u64>,
}

impl Stats {
    pub fn new(material: MaterialBuckets, kings: Option<KingBuckets>) -> Self {
        Self {
            by_material: vec![0; material.count()],
            by_king: vec![0; kings.as_ref().map_or(0, KingBuckets::count)],
            material,
            kings,
            games: None,
            positions: 0,
            kept: 0,
            outcomes: [0; 3],
            unscored: 0,
            score_sum: 0,
            score_range: None,
            checks: 0,
        }
    }

    pub fn add(&mut self, entry: &FileEntry<'_>, kept: bool) {
        let (position, score) = (entry.position(), entry.score());
        self.positions += 1;
        self.kept += u64::from(kept);
        self.outcomes[entry.outcome() as usize] += 1;
        self.score_sum += i128::from(score);
        if entry.is_unscored() {
            self.unscored += 1;
        } else {
            self.score_range =
                Some(self.score_range.map_or((score, score), |(min, max)| (min.min(score), max.max(score))));
        }
        self.checks += u64::from(entry.board().in_check());
        self.by_material[self.material.bucket(&position)] += 1;
        self.kings.iter().flat_map(|kings| kings.buckets(&position)).for_each(|bucket| self.by_king[bucket] += 1);
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let share = |count: u64| format!("{count} ({:.1}%)", 100.0 * count as f64 / self.positions.max(1) as f64);
        let list = |counts: &[u64]| counts.iter().map(u64::to_string).collect::<Vec<_>>().join(", ");
        writeln!(out, "positions: {}", self.positions)?;
        self.games.iter().try_for_each(|games| writeln!(out, "games: {games}"))?;
        writeln!(out, "kept by the filter: {}", share(self.kept))?;
        for (name, count) in ["losses", "draws", "wins"].into_iter().zip(self.outcomes) {
            writeln!(out, "{name} for the mover: {}", share(count))?;
        }
        self.score_range.iter().try_for_each(|(min, max)| writeln!(out, "scores: {min} to {max}"))?;
        writeln!(out, "sum of scores: {}", self.score_sum)?;
        writeln!(out, "without a score (32002): {}", share(self.unscored))?;
        writeln!(out, "in check: {}", share(self.checks))?;
        writeln!(out, "material buckets: {}", list(&self.by_material))?;
        self.kings.iter().try_for_each(|_| writeln!(out, "king buckets, of both sides: {}", list(&self.by_king)))
    }
}
