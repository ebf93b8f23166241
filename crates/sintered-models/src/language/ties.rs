//! Weight tying: whether a language model's head shares its weight with the embedding of tokens.

use sintered::Result;
use sintered::io::Weights;
use sintered::prelude::*;

const HEAD: &str = "lm_head.weight";

pub(super) fn has_tied_head(model: &impl Module) -> bool {
    // A tied parameter is listed under its first name only.
    model.parameters().get(HEAD).is_none()
}

/// As in `transformers`, a file whose head differs from its embedding, `table`, overrules `tie_word_embeddings`.
pub(super) fn untie_if_different(model: &impl super::LanguageModel, weights: &Weights, table: &str) -> Result<()> {
    let has_both = [HEAD, table].iter().all(|name| weights.shape(name).is_some());
    if has_both && has_tied_head(model) && weights.read(HEAD)?.to_bytes() != weights.read(table)?.to_bytes() {
        let head = model.head();
        head.untie_weight(Init::constant(0.0).param(head.weight().shape()));
    }
    Ok(())
}
