//! Random tensors, dropout, distributions and sampling.

use sintered::prelude::*;

use super::Entry;

pub const TABLES: &[&[Entry]] = &[FUNCTIONS, LAYERS];

functions! { FUNCTIONS, |a|
    "rand" => Tensor::rand(a.ints("shape")),
    "randn" => Tensor::randn(a.ints("shape")),
    "randint" => Tensor::randint(0, 1000, a.ints("shape")),
    "uniform" => Tensor::uniform(-1.0, 2.0, a.ints("shape")),
    "randperm" => Tensor::randperm(a.size("count")),
    "rand_like" => a[0].rand_like(),
    "randn_like" => a[0].randn_like(),
    "bernoulli" => a[0].bernoulli(),
    "multinomial" => a[0].multinomial(a.size("count"), a.flag("replacement")),
    "dropout" => a[0].dropout(0.1),
    "Normal::sample" => Normal::new(&a[0], &a[1]).sample(),
    "Normal::rsample" => Normal::new(&a[0], &a[1]).rsample(),
    "Normal::log_prob" => Normal::new(&a[0], &a[1]).log_prob(&a[2]),
    "Normal::entropy" => Normal::new(&a[0], &a[1]).entropy(),
    "Normal::kl" => Normal::new(&a[0], &a[1]).kl(&Normal::new(&a[2], &a[3])),
    "Bernoulli::sample" => Bernoulli::from_logits(&a[0]).sample(),
    "Bernoulli::probs" => Bernoulli::from_logits(&a[0]).probs(),
    "Bernoulli::log_prob" => Bernoulli::from_logits(&a[0]).log_prob(&a[1]),
    "Bernoulli::entropy" => Bernoulli::from_logits(&a[0]).entropy(),
    "Bernoulli::kl" => Bernoulli::from_logits(&a[0]).kl(&Bernoulli::from_logits(&a[1])),
    "Categorical::sample" => Categorical::from_logits(&a[0]).sample(),
    "Categorical::probs" => Categorical::from_logits(&a[0]).probs(),
    "Categorical::logits" => Categorical::from_logits(&a[0]).logits(),
    "Categorical::mode" => Categorical::from_logits(&a[0]).mode(),
    "Categorical::log_prob" => Categorical::from_logits(&a[0]).log_prob(&a[1]),
    "Categorical::entropy" => Categorical::from_logits(&a[0]).entropy(),
    "Categorical::kl" => Categorical::from_logits(&a[0]).kl(&Categorical::from_logits(&a[1])),
    "Sampler::sample" => Sampler::new().top_k(a.size("k")).sample(&a[0]),
    "Sampler::sample/top_p" => Sampler::new().top_p(0.9).sample(&a[0]),
    "Sampler::penalize" => Sampler::new().repetition_penalty(1.5).penalize(&a[0], &a[1]),
}

layers! { LAYERS, |a|
    "Dropout" => Dropout::new(0.1),
    "Dropout1d" => Dropout1d::new(0.1),
    "Dropout2d" => Dropout2d::new(0.1),
    "Dropout3d" => Dropout3d::new(0.1),
}
