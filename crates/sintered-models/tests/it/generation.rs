//! Generating, alone and in batches.

use serde_json::json;
use sintered_models::prelude::*;

use crate::fixtures::*;

fn endless(tokens: usize) -> GenerateOptions {
    GenerateOptions::new().max_tokens(tokens).stop_tokens([])
}

#[test]
fn greedy_tokens_are_those_of_transformers_even_in_training_mode() {
    for name in ["llama", "gpt2"] {
        let (model, want) = (CausalLm::from_pretrained(fixture(name)).unwrap(), expected(name));
        model.train();
        assert_eq!(model.generate(&rows(&want["ids"]), &endless(16)).unwrap().finish(), rows(&want["greedy"]));
    }
}

#[test]
fn prompts_of_different_lengths_continue_as_they_would_alone() {
    // So many prompts that they are read in more than one piece.
    let prompts: Vec<Vec<u32>> = (0..120).map(|at| (0..=at % 12).map(|id| 3 + (5 * id + at) % 40).collect()).collect();
    for (name, penalty) in [("llama", 1.0), ("gpt2", 1.0), ("llama", 3.0)] {
        let model = CausalLm::from_pretrained(fixture(name)).unwrap();
        let options = endless(6).sampler(Sampler::greedy().repetition_penalty(penalty));
        let together = model.generate(&prompts, &options).unwrap().finish();
        for at in [0, 4, 11, 118] {
            assert_eq!(together[at], model.generate(&prompts[at..=at], &options).unwrap().finish()[0], "{name} {at}");
        }
    }
}

#[test]
fn a_text_ends_before_its_stop_token_or_with_the_context() {
    let (prompts, full) = (rows(&expected("llama")["ids"]), rows(&expected("llama")["greedy"]));
    let stops = [full[0][2], full[1][5]];
    let want: Vec<Vec<u32>> =
        full.iter().map(|text| text.iter().copied().take_while(|id| !stops.contains(id)).collect()).collect();
    let folder = edited("llama", "generation_config.json", json!({ "eos_token_id": stops }));
    let model = Llama::from_pretrained(&folder).unwrap();
    let steps: Vec<_> = model.generate(&prompts, &GenerateOptions::new()).unwrap().collect();
    let step = |at: usize| want.iter().map(|text| text.get(at).copied()).collect::<Vec<_>>();
    assert_eq!(steps, (0..want[0].len().max(want[1].len())).map(step).collect::<Vec<_>>());

    assert_eq!(model.generate(&[[5; 90]], &endless(usize::MAX)).unwrap().count(), 6);
    assert_eq!(model.generate(&[[5]], &endless(0)).unwrap().count(), 0);
}

#[test]
fn the_models_own_sampler_is_the_default() {
    let sample = |changes, options: GenerateOptions| {
        manual_seed(3);
        let model = Llama::from_pretrained(edited("llama", "generation_config.json", changes).path()).unwrap();
        model.generate(&[[7, 8]], &options).map(|generation| generation.finish())
    };
    let own = sample(json!({ "do_sample": true, "temperature": 2.0, "top_p": 0.9 }), endless(12)).unwrap();
    assert_eq!(
        own,
        sample(json!({}), endless(12).sampler(Sampler::new().temperature(2.0).top_k(50).top_p(0.9))).unwrap()
    );
    assert_ne!(own, sample(json!({ "temperature": 2.0 }), endless(12)).unwrap());
    assert_refused(sample(json!({ "num_beams": 4 }), endless(1)), &["generation_config.json", "num_beams"]);
    sample(json!({ "num_beams": 4 }), endless(1).sampler(Sampler::greedy())).unwrap();
}

#[test]
fn prompts_that_cannot_be_continued_are_refused() {
    let model = Llama::from_pretrained(fixture("llama")).unwrap();
    let generate = |prompts: &[&[u32]]| model.generate(prompts, &GenerateOptions::new());
    assert_refused(generate(&[]), &["no prompt"]);
    assert_refused(generate(&[&[1], &[]]), &["prompt 1 has 0 tokens"]);
    assert_refused(generate(&[&[1; 96]]), &["96 tokens", "to 95"]);
    assert_refused(generate(&[&[1, 300]]), &["token 300"]);
}

#[test]
#[should_panic(expected = "the logits of text 0 are not finite")]
fn a_model_that_has_diverged_generates_no_text() {
    let model = Llama::from_pretrained(fixture("llama")).unwrap();
    let params = model.parameters();
    let (_, last) = params.iter().last().unwrap();
    last.set(last.tensor().detach() * f64::NAN);
    model.generate(&[[3, 4]], &endless(2)).unwrap().finish();
}
