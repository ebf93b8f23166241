//! Fine-tunes a language model with LoRA on a JSON-lines file, and saves the adapter in PEFT's layout.
//!
//!     cargo run --release --features hub --example lora -- FILE --out FOLDER
//!     cargo run --release --features hub --example chat -- --adapter FOLDER
//!
//! Each line is one of these. Only an assistant's last answer is learned, or all of a text.
//!
//!     {"messages": [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}]}
//!     {"prompt": "…", "completion": "…"}
//!     {"text": "…"}

mod common;

use std::path::PathBuf;

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use serde_json::Value;
use sintered::{Error, Result};
use sintered_models::prelude::*;

/// Batches are padded to a multiple of this, so that the compiled step meets few shapes.
const BUCKET: usize = 16;

/// Trains a LoRA adapter.
#[derive(Parser)]
struct Args {
    /// JSON lines with "messages", with "prompt" and "completion", or with "text"
    file: PathBuf,
    /// The folder for the adapter
    #[arg(long, default_value = "runs/lora")]
    out: PathBuf,
    /// A language model's folder or name
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
    /// How to hold the frozen weights
    #[arg(long, value_enum, default_value = "stored")]
    weights: common::Weights,
    #[arg(long, default_value_t = 8, value_parser = at_least(1))]
    rank: usize,
    #[arg(long, default_value_t = 3, value_parser = at_least(1))]
    epochs: usize,
    #[arg(long, default_value_t = 4, value_parser = at_least(1))]
    batch: usize,
    #[arg(long, default_value_t = 5e-4)]
    lr: f64,
    /// Longer examples are cut to this many tokens
    #[arg(long, default_value_t = 512, value_parser = at_least(2))]
    max_len: usize,
    /// Where to run: cpu, cuda, cuda:N or best
    #[arg(long, default_value = "cpu")]
    device: Device,
}

fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=1 << 20)
}

struct Example {
    ids: Vec<u32>,
    /// How many of them are the prompt, which is left out of the loss.
    prompt: usize,
}

fn parse(line: &str, tokenizer: &Tokenizer) -> Result<Example> {
    let record: Value = serde_json::from_str(line).map_err(|cause| Error::other(format!("it is not JSON: {cause}")))?;
    let text = |of: &Value, key: &str| {
        of[key].as_str().map(str::to_owned).ok_or_else(|| Error::other(format!("it has no string {key:?}")))
    };
    let ended = |text: &str| tokenizer.encode(text).map(|ids| ids.into_iter().chain(tokenizer.eos_id()).collect());
    let messages: Vec<_> = match &record["messages"] {
        Value::Array(turns) => turns
            .iter()
            .map(|turn| Ok(Message::new(text(turn, "role")?, text(turn, "content")?)))
            .collect::<Result<_>>()?,
        _ if !record["prompt"].is_null() => {
            vec![Message::user(text(&record, "prompt")?), Message::assistant(text(&record, "completion")?)]
        }
        _ if !record["text"].is_null() => return Ok(Example { ids: ended(&text(&record, "text")?)?, prompt: 1 }),
        _ => return Err(Error::other("it has no \"messages\", \"prompt\" or \"text\"")),
    };
    let Some((answer, given @ [.., question])) = messages.split_last().filter(|(last, _)| last.role == "assistant")
    else {
        return Err(Error::other("it must end with the assistant's answer to some message"));
    };
    let (prompt, ids) = match tokenizer.has_chat_template() || record["prompt"].is_null() {
        true => (tokenizer.encode_chat(given)?, tokenizer.encode_chat(&messages)?),
        false => (tokenizer.encode(&question.content)?, ended(&(question.content.clone() + &answer.content))?),
    };
    // The prompt's last token may have merged with the answer's first.
    Ok(Example { prompt: prompt.iter().zip(&ids).take_while(|(a, b)| a == b).count().max(1), ids })
}

struct Examples {
    all: Vec<Example>,
    max_len: usize,
}

impl Dataset for Examples {
    type Batch = Batch;

    fn len(&self) -> usize {
        self.all.len()
    }

    /// Padding comes last, where no token sees it, so it needs no mask.
    fn batch(&self, indices: &[usize], _: &mut BatchContext) -> Result<Batch> {
        let longest = indices.iter().map(|&index| self.all[index].ids.len()).fold(1, usize::max);
        let shape = [indices.len(), longest.next_multiple_of(BUCKET).min(self.max_len)];
        let (mut ids, mut labels) = (Vec::new(), Vec::new());
        for example in indices.iter().map(|&index| &self.all[index]) {
            for at in 0..shape[1] {
                let id = example.ids.get(at).map(|&id| i64::from(id));
                ids.push(id.unwrap_or(0));
                labels.push(id.filter(|_| at >= example.prompt).unwrap_or(IGNORED_LABEL));
            }
        }
        Ok(Batch { inputs: Tensor::from_vec(ids, shape), targets: Tensor::from_vec(labels, shape) })
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    if !(args.lr > 0.0 && args.lr <= 1.0) {
        return Err(Error::other("--lr must be above 0 and at most 1"));
    }
    let lines = common::read_lines(&args.file)?;
    let tokenizer = Tokenizer::from_pretrained(&args.model)?;
    let model = CausalLm::from_pretrained(Source::new(&args.model).weights(args.weights.into()))?;
    model.to_device(args.device)?;
    let max_len = args.max_len.min(model.max_len());
    let read = |(number, line): &(usize, String)| {
        let fault = |cause: String| Error::file(&args.file, format!("line {number}: {cause}"));
        let example = parse(line, &tokenizer).map_err(|cause| fault(cause.to_string()))?;
        let learns = example.prompt < example.ids.len().min(max_len);
        learns.then_some(example).ok_or_else(|| fault(format!("its first {max_len} tokens hold nothing to learn")))
    };
    let all: Vec<_> = lines.iter().map(read).collect::<Result<_>>()?;
    let cut = all.iter().filter(|example| example.ids.len() > max_len).count();
    // The folder is made now, so that a bad path is found before the training and not after it.
    std::fs::create_dir_all(&args.out).map_err(|cause| Error::file(&args.out, cause))?;

    manual_seed(0);
    let lora = LoraConfig::new(args.rank).alpha(2.0 * args.rank as f64).attach(&model)?;
    println!("{} examples, of which {cut} are cut; {} numbers to train", all.len(), lora.parameters().numel());
    let steps = args.epochs * all.len().div_ceil(args.batch);
    let loader = DataLoader::new(Examples { all, max_len }, args.batch).shuffle(true).device(args.device);
    let opt = AdamW::new(lora.parameters(), args.lr).weight_decay(0.0);
    model.train();
    let step = compile(|batch: &Batch| {
        let loss = model.loss(&batch.inputs, &batch.targets);
        opt.zero_grad();
        loss.backward();
        clip_grad_norm(lora.parameters(), 1.0);
        opt.step();
        loss
    });
    let mut done = 0;
    for epoch in 1..=args.epochs {
        let mut losses = Vec::new();
        for batch in loader.iter() {
            opt.set_lr(args.lr * (1.0 - done as f64 / steps as f64));
            losses.push(step.try_call(&batch?)?.item());
            done += 1;
        }
        println!("epoch {epoch}: loss {:.4}", losses.iter().sum::<f64>() / losses.len() as f64);
        lora.save_pretrained(&args.out)?;
    }
    eprintln!("The adapter is in {}", args.out.display());
    Ok(())
}
