//! What an export's `quantised.json` says of the weights beside it.

use std::path::Path;

use sintered::{Module, Result};

use super::{LAYOUT, Layout};
use crate::Architecture;
use crate::error::in_file;

/// The network that an export records. `path` is its folder, its `raw.bin`, or its `optimiser_state` or a file in that.
/// bullet's exports record none, and nor do those whose list is not [`describing`](super::SaveList::describing) one.
///
/// # Errors
/// If its `quantised.json` cannot be read.
pub fn trained_as(path: impl AsRef<Path>) -> Result<Option<Architecture>> {
    Ok(layout_of(path.as_ref())?.and_then(|layout| layout.network))
}

/// The layout of the export that `path` is a part of.
pub(super) fn layout_of(path: &Path) -> Result<Option<Layout>> {
    let Ok(path) = path.canonicalize() else { return Ok(None) };
    let state = path.ancestors().take(2).find(|path| path.ends_with("optimiser_state"));
    let folder = match state {
        Some(state) => state.parent(),
        None if path.ends_with("raw.bin") => path.parent(),
        None => Some(&*path),
    };
    folder.map(|folder| folder.join(LAYOUT)).filter(|file| file.exists()).map(Layout::read).transpose()
}

/// Refuses weights that were trained as another network than `module`, where both are known.
pub(super) fn check_network(path: &Path, module: &(impl Module + ?Sized)) -> Result<()> {
    let Some(network) = Architecture::of(module) else { return Ok(()) };
    let Some(trained) = trained_as(path)? else { return Ok(()) };
    let remedy = "make them agree or, to take the weights regardless, copy optimiser_state/weights.bin elsewhere";
    network.check_can_load(&trained).map_err(|cause| in_file(path, format!("{cause}; {remedy}")))
}
