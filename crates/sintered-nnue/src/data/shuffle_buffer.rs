//! The shuffle buffer: an endless series of blocks, each read from the data and shuffled by its own number.
//!
//! A block depends only on where it starts, so a run resumes by reading one block again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sintered::{Error, Result};

use super::Data;
use super::source::Pass;
use crate::Sample;
use crate::formats::Cursor;

/// The size of a block when nothing is shuffled.
const IN_ORDER: usize = 1 << 16;

/// All that makes a block what it is.
#[derive(Clone, Debug)]
pub(super) struct Start {
    pub number: u64,
    pub cursors: Vec<Cursor>,
}

pub(super) struct Block<P> {
    pub start: Arc<Start>,
    pub positions: Vec<P>,
}

pub(super) struct Blocks<P> {
    pass: Pass<P>,
    number: u64,
    buffer: usize,
    /// A block that has this many positions ends with its pass, so that none is in it twice.
    enough: usize,
    seed: u64,
}

impl<P: Sample> Blocks<P> {
    pub fn open(data: &Data<P>, start: &Start, enough: usize, seed: u64) -> Result<Self> {
        data.check()?;
        Ok(Self {
            pass: Pass::open(data.clone(), &start.cursors)?,
            number: start.number,
            buffer: data.buffer,
            enough,
            seed,
        })
    }

    /// The next block, in the memory of an old one. It gives up once `stop` is set.
    pub fn next(&mut self, mut positions: Vec<P>, stop: &AtomicBool) -> Result<Block<P>> {
        positions.clear();
        let start = Arc::new(Start { number: self.number, cursors: self.pass.cursors.clone() });
        let size = if self.buffer == 0 { IN_ORDER } else { self.buffer };
        let mut at_rewind = None;
        while positions.len() < size && !stop.load(Relaxed) {
            if self.pass.has_ended() {
                if positions.len() >= self.enough {
                    break;
                } else if at_rewind.replace(positions.len()) == Some(positions.len()) {
                    return Err(self.pass.empty());
                }
                self.pass.rewind();
            }
            reserve(&mut positions, size)?;
            self.pass.turn(&mut positions)?;
        }
        if self.buffer > 0 && !stop.load(Relaxed) {
            crate::random::shuffle(&mut crate::random::stream(self.seed, self.number), &mut positions);
        }
        self.number += 1;
        Ok(Block { start, positions })
    }
}

/// Makes room for another turn. It doubles, so that little data needs little memory, but not past the block's size.
fn reserve<P>(positions: &mut Vec<P>, size: usize) -> Result<()> {
    const SLACK: usize = 4096;
    let len = positions.len();
    if positions.capacity() - len >= SLACK {
        return Ok(());
    }
    let refused = |_| Error::other(format!("there is not enough memory for a shuffle buffer of {size} positions"));
    positions.try_reserve_exact(len.min(size - len) + SLACK).map_err(refused)
}
