//! The losses of a run so far, which are kept as text files of `superbatch,batch,loss` lines.

use std::fmt::Write;
use std::path::Path;

use sintered::Result;

use crate::formats::InputFile;

/// A loss, once `batch` batches of a superbatch were done.
#[derive(Clone, Copy, Debug)]
pub(super) struct Point {
    pub superbatch: u64,
    pub batch: u64,
    pub loss: f64,
}

#[derive(Debug, Default)]
pub(super) struct History(pub Vec<Point>);

impl History {
    /// The points up to a moment. A run that was killed may have logged later ones. Without a file there are none.
    pub fn read(path: &Path, until: (u64, u64)) -> Result<Self> {
        let mut points = Vec::new();
        if path.exists() {
            let mut input = InputFile::open(path)?;
            while let Some((point, _)) =
                input.line(|line| parse(line).ok_or("expected `superbatch,batch,loss`".into()))?
            {
                points.push(point);
            }
        }
        points.retain(|point| (point.superbatch, point.batch) <= until);
        Ok(Self(points))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut text = String::new();
        self.0
            .iter()
            .for_each(|point| _ = writeln!(text, "{},{},{}", point.superbatch, point.batch, point.loss as f32));
        text.into_bytes()
    }
}

fn parse(line: &str) -> Option<Point> {
    let mut fields = line.splitn(3, ',').map(str::trim);
    Some(Point {
        superbatch: fields.next()?.parse().ok()?,
        batch: fields.next()?.parse().ok()?,
        loss: fields.next()?.parse().ok()?,
    })
}
