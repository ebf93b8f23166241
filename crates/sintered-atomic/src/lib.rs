//! Replacing a file whole or not at all. Every crate of Sintered writes through this one, which is internal and
//! promises nothing.
//!
//! The new contents go to a temporary file beside the old, which is flushed to the disk and renamed. A symbolic link is
//! followed, and the file keeps its permissions. What is read-only or is not a plain file is refused.

#![forbid(unsafe_code)]

mod draft;
mod folder;
mod target_file;
mod temporary;

pub use self::draft::{Draft, replace};
pub use self::folder::{FolderError, StagingFolder, write_folder};
pub use self::target_file::{check_replaceable, follow_links, parent};
pub use self::temporary::remove_if_abandoned;
