//! Embeddings, attention, and the norms that work on one sample at a time.

use sintered::BagMode;

use crate::args::Args;

family! { |a|
    "F.embedding" => a.tensor("weight").embedding(a.input(), padding_idx(a)),
    "F.embedding_bag" => {
        let mode = a.choice("mode", &[("sum", BagMode::Sum), ("mean", BagMode::Mean), ("max", BagMode::Max)]);
        a.tensor("weight").embedding_bag(a.input(), mode, a.optional("per_sample_weights"), padding_idx(a))
    },
}

fn padding_idx(a: &Args) -> Option<i64> {
    (!a.is_null("padding_idx")).then(|| a.int("padding_idx"))
}
