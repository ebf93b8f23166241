//! Sintered's side of the op sweep, which `tools/bench/ops.md` describes.
//!
//! It reads one [`Request`] from each line of its input, and prints one line of JSON in reply. `--list` prints
//! the names of its entries instead.

mod args;
mod entries;
mod files;
mod measure;

use std::io::stdin;
use std::panic::{self, AssertUnwindSafe};

use serde_json::json;

use crate::measure::{Request, measure};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    if std::env::args().any(|argument| argument == "--list") {
        entries::all().for_each(|(name, _)| println!("{name}"));
        return Ok(());
    }
    // A panic's message goes into the reply.
    panic::set_hook(Box::new(|_| ()));
    for line in stdin().lines() {
        let request: Request = serde_json::from_str(&line?)?;
        let reply = match panic::catch_unwind(AssertUnwindSafe(|| measure(&request))) {
            Ok(Ok(reply)) => serde_json::to_value(reply)?,
            Ok(Err(error)) => json!({ "error": error.to_string() }),
            Err(panic) => {
                let formatted = panic.downcast_ref::<String>().map(String::as_str);
                json!({ "error": formatted.or(panic.downcast_ref().copied()).unwrap_or("a panic") })
            }
        };
        println!("{reply}");
    }
    Ok(())
}
