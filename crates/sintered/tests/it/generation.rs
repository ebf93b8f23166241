//! The key-value cache, the sampler and beam search.

use sintered::prelude::*;

use crate::checks::{assert_close, assert_near, assert_refused, values};

const VOCAB: usize = 11;

#[derive(Module)]
struct Gpt {
    tokens: Embedding,
    positions: LearnedPositions,
    body: TransformerEncoder,
    head: Linear,
}

fn config() -> TransformerConfig {
    TransformerConfig::new(32, 4)
        .feedforward(24)
        .dropout(0.0)
        .norm_first(true)
        .kv_heads(2)
        .rotary(RotaryPositions::new(8))
}

impl Gpt {
    fn new() -> Self {
        manual_seed(1);
        Self {
            tokens: Embedding::new(VOCAB, 32),
            positions: LearnedPositions::new(20, 32),
            body: TransformerEncoder::new(&config(), 2).final_norm(true),
            head: Linear::new(32, VOCAB),
        }
    }

    fn uncached(&self, ids: &Tensor) -> Tensor {
        let x = self.positions.forward(&self.tokens.forward(ids));
        no_grad(|| self.head.forward(&self.body.forward_masked(&x, &AttentionMask::causal()).select(1, -1)))
    }

    fn cached(&self, ids: &Tensor, cache: &KvCache) -> Tensor {
        no_grad(|| {
            let x = self.positions.forward_at(&self.tokens.forward(ids), &cache.positions(ids.size(1)));
            self.head.forward(&self.body.forward_cached(&x, cache, &AttentionMask::none()).select(1, -1))
        })
    }
}

#[test]
fn cached_generation_equals_uncached() {
    let model = Gpt::new();
    let cache = model.body.new_cache(2, 16);
    let step = compile(|ids: &Tensor| model.cached(ids, &cache));
    for compiled in [false, true] {
        cache.clear();
        // The prompt comes in two steps, so the second's causal mask must align at the bottom right.
        let mut ids = Tensor::randint(0, VOCAB as i64, [2, 7]);
        model.cached(&ids.narrow(1, 0, 3), &cache);
        let mut new = ids.narrow(1, 3, 4).contiguous();
        while ids.size(1) <= 16 {
            let logits = if compiled { step.call(&new) } else { model.cached(&new, &cache) };
            assert_close(&logits, &values(&model.uncached(&ids)), 1e-5, (compiled, ids.size(1)));
            new = Sampler::new().sample(&logits).unsqueeze(1);
            ids = Tensor::cat(&[&ids, &new], 1);
        }
        let full = step.try_call(&new).unwrap_err().to_string();
        assert!(full.matches("16").count() == 2 && cache.len() == 16, "{full}");
    }
    assert_eq!(step.stats().traces(), 2, "one for the prompt, and one for every later position");
}

#[test]
fn a_cached_decoder_equals_an_uncached_one() {
    let decoder = TransformerDecoder::new(&config(), 2).final_norm(true);
    let mask = AttentionMask::none().key_padding(&Tensor::new([[false, false, true], [false, false, false]]));
    let cache = decoder.new_cache(&Tensor::zeros([2, 3, 32]), 5);
    let step = compile(|x: &Tensor| no_grad(|| decoder.forward_cached(x, &cache, &mask)));
    for _ in 0..2 {
        let (memory, x) = (Tensor::randn([2, 3, 32]), Tensor::randn([2, 5, 32]));
        decoder.reset_cache(&cache, &memory);
        let steps: Vec<_> = x.split(1, 1).iter().map(|x| step.call(x)).collect();
        assert_near(&Tensor::cat(&steps, 1), &values(&decoder.forward(&x, &memory, &AttentionMask::causal(), &mask)));
    }
    assert_eq!(step.stats().traces(), 1);
}

#[test]
fn a_slice_is_written_in_place_or_not_at_all() {
    let buffer = Buffer::new(Tensor::zeros([2, 4]));
    let write = |(start, new): &(Tensor, Tensor)| buffer.set_slice(1, start, new);
    let (step, at) = (compile(write), |start: i64| (Tensor::new(start), Tensor::full([2, 2], start as f64)));
    let address = || buffer.tensor().as_slice::<f32>().unwrap().as_ptr();
    let before = address();
    write(&at(1));
    step.call(&at(2));
    assert_refused(&["set_slice", "4"], || write(&at(3)));
    assert!(step.try_call(&at(3)).is_err());
    assert_near(&buffer.tensor(), &[0.0, 1.0, 2.0, 2.0, 0.0, 1.0, 2.0, 2.0]);
    assert_eq!(address(), before);

    buffer.set_entries(0, &[1], &Tensor::ones([1, 4]));
    assert_near(&buffer.tensor(), &[0.0, 1.0, 2.0, 2.0, 1.0, 1.0, 1.0, 1.0]);
    assert_refused(&["set_entries", "[2, 4]", "[1, 4]"], || buffer.set_entries(0, &[1], &Tensor::ones([2, 4])));
}

#[test]
fn a_compiled_step_never_copies_the_cache() {
    let model = Gpt::new();
    let cache = model.body.new_cache(2, 1000);
    let sampler = Sampler::new().top_k(3).top_p(0.9).min_p(0.1).typical_p(0.9).eta_cutoff(0.1).repetition_penalty(1.1);
    let step = compile(|ids: &Tensor| sampler.sample_after(&model.cached(ids, &cache), ids));
    let plan = step.explain(&Tensor::new([[1i64], [2]])).unwrap();
    // Each layer's keys alone take 128,000 bytes.
    assert!(plan.arena_bytes() < 32_000, "{plan}");
}

#[test]
fn a_sampler_draws_each_token_as_often_as_it_should() {
    const DRAWS: usize = 20_000;
    let logits = Tensor::new([0.1f32, 0.4, 0.0, 0.3, 0.2]).log().expand([DRAWS, 5]);
    let cases = [
        (Sampler::new(), [1.0, 4.0, 0.0, 3.0, 2.0]),
        (Sampler::new().temperature(0.5), [1.0, 16.0, 0.0, 9.0, 4.0]),
        (Sampler::new().top_k(3), [0.0, 4.0, 0.0, 3.0, 2.0]),
        (Sampler::new().top_p(0.6), [0.0, 4.0, 0.0, 3.0, 0.0]),
        (Sampler::new().top_k(2).top_p(0.5), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Sampler::new().min_p(0.6), [0.0, 4.0, 0.0, 3.0, 0.0]),
        // The entropy is 1.28, and the surprises nearest to it are 1.20 and 1.61.
        (Sampler::new().typical_p(0.4), [0.0, 0.0, 0.0, 3.0, 2.0]),
        (Sampler::new().epsilon_cutoff(0.25), [0.0, 4.0, 0.0, 3.0, 0.0]),
        (Sampler::new().epsilon_cutoff(0.9), [0.0, 1.0, 0.0, 0.0, 0.0]),
        // √0.25 · exp(-1.28) is 0.14.
        (Sampler::new().eta_cutoff(0.25), [0.0, 4.0, 0.0, 3.0, 2.0]),
        (Sampler::new().temperature(1e-300), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Sampler::greedy(), [0.0, 1.0, 0.0, 0.0, 0.0]),
        // The logarithm of token 1's 0.4 is doubled, once however often it came.
        (Sampler::new().repetition_penalty(2.0), [1.0, 1.6, 0.0, 3.0, 2.0]),
    ];
    manual_seed(0);
    for (sampler, weights) in cases {
        let sample = |logits: &Tensor| sampler.sample_after(logits, &Tensor::new([1i64, 1]).expand([DRAWS, 2]));
        for drawn in [sample(&logits), compile(sample).call(&logits)] {
            let shares = drawn.unsqueeze(1).eq(Tensor::arange(5)).cast(DType::F64).mean_axis(0);
            assert_close(&shares, &weights.map(|weight| weight / weights.iter().sum::<f64>()), 0.012, sampler);
            assert_eq!(shares.eq(0.0).to_vec::<bool>(), weights.map(|weight| weight == 0.0), "{sampler:?}");
        }
    }
    assert_refused(&["top_p", "1.5"], || Sampler::new().top_p(1.5));
    assert_refused(&["min_p", "-0.5"], || Sampler::new().min_p(-0.5));
    assert_refused(&["temperature", "-1"], || Sampler::new().temperature(-1.0));
    assert_refused(&["repetition_penalty", "sample_after"], || Sampler::new().repetition_penalty(2.0).sample(&logits));
}

#[test]
fn a_wide_enough_beam_finds_the_best_of_all_sequences() {
    manual_seed(2);
    // The logits depend on the position and the last token. Token 0 ends a sequence.
    let table = Tensor::randn([4, 3, 3]).log_softmax(-1);
    let log_probs = values(&table);
    for power in [0.0, 1.0, 3.0] {
        let (mut open, mut all) = (vec![(vec![1usize], 0.0)], Vec::new());
        while let Some((tokens, log_prob)) = open.pop() {
            let (len, last) = (tokens.len() - 1, tokens[tokens.len() - 1]);
            if last == 0 || len == 4 {
                all.push((
                    log_prob / (len as f64).powf(power),
                    tokens[1..].iter().map(|&id| id as i64).collect::<Vec<_>>(),
                ));
            } else {
                open.extend(
                    (0..3).map(|id| ([&tokens[..], &[id]].concat(), log_prob + log_probs[len * 9 + last * 3 + id])),
                );
            }
        }
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        let search = BeamSearch::new(24, 4).end_token(0).length_penalty(power);
        let found = search.search(&[1], |beams| {
            table.select(0, beams.tokens.size(1) - 1).index_select(0, &beams.tokens.select(1, -1))
        });
        assert_eq!(found.len(), 24);
        for (found, (score, tokens)) in found.iter().zip(&all) {
            assert!(
                found.tokens == *tokens && (found.score - score).abs() < 1e-5,
                "{found:?}, not {tokens:?} at {score}"
            );
        }
    }
}

#[test]
fn beam_search_with_a_cache_equals_one_without() {
    let model = Gpt::new();
    let (search, cache) = (BeamSearch::new(3, 8).end_token(0), model.body.new_cache(3, 10));
    let step = compile(|(parents, ids): &(Tensor, Tensor)| {
        cache.reorder(parents);
        model.cached(ids, &cache)
    });
    let cached = search.search(&[4, 7], |beams| step.call(&(beams.parents.clone(), beams.new_tokens.clone())));
    let uncached = search.search(&[4, 7], |beams| model.uncached(&beams.tokens));
    assert_eq!((cached.len(), uncached.len()), (3, 3));
    for (a, b) in cached.iter().zip(&uncached) {
        assert!(a.tokens == b.tokens && (a.score - b.score).abs() < 1e-5, "{a:?} and {b:?}");
    }
}

#[test]
fn a_pass_through_a_cache_has_the_gradients_of_a_causal_one() {
    manual_seed(0);
    let body = TransformerEncoder::new(&TransformerConfig::new(8, 2).feedforward(8).dropout(0.0), 2);
    let (x, weights) = (Tensor::randn([2, 5, 8]), Tensor::randn([2, 5, 8]));
    let gradients = |y: Tensor| {
        body.zero_grad();
        (y * &weights).sum().backward();
        Tensor::cat(&body.parameters().iter().map(|(_, param)| param.grad().unwrap().flatten()).collect::<Vec<_>>(), 0)
    };
    let expected = gradients(body.forward_masked(&x, &AttentionMask::causal()));

    let cache = body.new_cache(2, 9);
    let cached = |x: &Tensor| gradients(body.forward_cached(x, &cache, &AttentionMask::none()));
    assert!(cached(&x).allclose(&expected, 1e-4, 1e-5));
    cache.clear();
    assert!(compile(cached).call(&x).allclose(&expected, 1e-4, 1e-5));
}

#[test]
fn a_row_without_a_distribution_gives_no_token() {
    let (nan, inf) = (f32::NAN, f32::INFINITY);
    let logits = Tensor::new([[0.0, nan, 1.0], [-inf; 3], [0.0, 0.0, inf], [-inf, 2.0, -inf]]);
    let cases = [(Sampler::greedy(), 2), (Sampler::new(), -1), (Sampler::new().top_k(2).top_p(0.5), -1)];
    for (sampler, of_infinity) in cases {
        let expected = [-1, -1, of_infinity, 1];
        assert_eq!(sampler.sample(&logits).to_vec::<i64>(), expected);
        assert_eq!(compile(|logits: &Tensor| sampler.sample(logits)).call(&logits).to_vec::<i64>(), expected);
    }
}
