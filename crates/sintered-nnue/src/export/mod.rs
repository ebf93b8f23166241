//! Files for engines and for bullet: save lists, the layout beside them, optimiser state, and integer inference.
//!
//! Tensors go by bullet's names. For a layer `l1`, those are `l1w`, `l1b` and, for a factoriser, `l1f`. A weight is
//! `[inputs, outputs]` in row-major order, whichever way its layer holds it.
//!
//! ```
//! use sintered_nnue::Architecture;
//! use sintered_nnue::export::{IntegerNetwork, Quantisation, Weights};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let architecture = Architecture::default();
//! let network = architecture.build()?;
//! Quantisation::default().save_list(&architecture).write(&Weights::of(&network), &folder)?;
//!
//! let position = "4k3/8/8/8/8/8/4P3/4K3 w - - | 0 | 0.5".parse()?;
//! let exact = 400.0 * architecture.encoder()?.evaluate(&network, &[position])?.item();
//! assert!((f64::from(IntegerNetwork::load(&folder)?.evaluate(&position)?) - exact).abs() < 5.0);
//! # Ok::<(), sintered::Error>(())
//! ```

mod inference;
mod layout;
mod origin;
mod quantisation;
mod save_list;
mod state;
mod weights;

pub(crate) use sintered::atomic::write_folder;

pub use self::inference::{IntegerNetwork, QuantisationError};
pub use self::layout::{Layout, Number};
pub use self::origin::trained_as;
pub use self::quantisation::Quantisation;
pub use self::save_list::{SaveList, Saved};
pub(crate) use self::state::state_files;
pub use self::state::{load_optimizer, load_weights};
pub use self::weights::Weights;
pub(crate) use self::weights::{BulletParam, bullet_params, unknown_tensor};

/// A file's path inside a folder, and its contents.
pub(crate) type Files = Vec<(&'static str, Vec<u8>)>;

const QUANTISED: &str = "quantised.bin";
const LAYOUT: &str = "quantised.json";

fn f32_bytes(values: &[f32]) -> impl Iterator<Item = u8> {
    values.iter().flat_map(|value| value.to_le_bytes())
}

fn f32_values(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}
