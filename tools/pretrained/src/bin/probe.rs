//! Sintered's side of `config_keys.py`: loads a folder, runs it on given inputs, and saves it again.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use sintered::Result;
use sintered::io::TensorFile;
use sintered_models::prelude::*;

const REFUSED: u8 = 3;
const GREEDY_TOKENS: usize = 6;

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Language,
    Bert,
    Classifier,
    Sentences,
    Resnet,
}

/// Prints the sum of each output. The exit status is 3 if the files are refused.
#[derive(Parser)]
struct Args {
    kind: Kind,
    /// The model's folder
    model: PathBuf,
    /// A folder with `input.safetensors`. It gets `output.safetensors`, and `saved` with the model or its adapter
    work: PathBuf,
    /// An adapter to load
    #[arg(long)]
    adapter: Option<PathBuf>,
    /// Attaches a random adapter. It is JSON with `targets`, `also_train`, `ensure_weight_tying` and `new_head`
    #[arg(long, value_parser = |text: &str| text.parse::<serde_json::Value>())]
    attach: Option<serde_json::Value>,
}

type Named = BTreeMap<String, Tensor>;

impl Args {
    /// Gives the model its adapter, if one is asked for, and saves that or else the model.
    fn adapt_and_save(&self, model: &impl Pretrained) -> Result<()> {
        let saved = self.work.join("saved");
        if let Some(adapter) = &self.adapter {
            return Lora::from_pretrained(model, adapter)?.save_pretrained(saved);
        }
        let Some(options) = &self.attach else { return model.save_pretrained(saved) };
        let names = |key: &str| options[key].as_array().into_iter().flatten().filter_map(|name| name.as_str());
        let config = LoraConfig::new(2).targets(names("targets")).also_train(names("also_train"));
        let lora = config.ensure_weight_tying(options["ensure_weight_tying"] == true).attach(model)?;
        for (_, param) in lora.parameters() {
            param.set(param.tensor() + param.tensor().randn_like() * 0.2);
        }
        lora.save_pretrained(saved)
    }

    /// The output in evaluation and in training, and the gradient that the first gives to the table of tokens.
    fn text_outputs(&self, model: &impl Pretrained, forward: impl Fn() -> Tensor) -> Result<Named> {
        self.adapt_and_save(model)?;
        model.eval();
        let output = forward();
        output.sin().sum().backward();
        let gradient = model.named_parameters()[0].1.grad();
        model.train();
        let outputs = [("output", Some(output)), ("training", Some(forward())), ("gradient", gradient)];
        Ok(outputs.into_iter().filter_map(|(name, tensor)| Some((name.into(), tensor?.detach()))).collect())
    }

    fn run(&self) -> Result<TensorFile> {
        let (input, mut result) = (TensorFile::read(self.work.join("input.safetensors"))?, TensorFile::default());
        let (source, ids) = (Source::new(&self.model).weights(WeightFormat::F32), &input.tensors["ids"]);
        let mut note_labels = |labels: &[String]| result.metadata.insert("labels".into(), labels.join("\n"));
        let tensors = match self.kind {
            Kind::Language => {
                let model = CausalLm::from_pretrained(source)?;
                let mut outputs = self.text_outputs(&model, || model.forward(ids))?;
                let prompt: Vec<_> = ids.select(0, 0).to_vec::<i64>().into_iter().map(|id| id as u32).collect();
                let options =
                    GenerateOptions::new().max_tokens(GREEDY_TOKENS).sampler(Sampler::greedy()).stop_tokens([]);
                let greedy = model.generate(&[prompt], &options)?.finish().remove(0);
                let greedy: Vec<_> = greedy.into_iter().map(i64::from).collect();
                outputs.insert("greedy".into(), Tensor::from_slice(&greedy, greedy.len()));
                outputs
            }
            Kind::Bert => {
                let model = Bert::from_pretrained(source)?;
                self.text_outputs(&model, || model.forward(ids))?
            }
            Kind::Classifier => {
                let model = match self.attach.as_ref().is_some_and(|options| options["new_head"] == true) {
                    true => BertClassifier::new(Bert::from_pretrained(source)?, ["no", "maybe", "yes"]),
                    false => BertClassifier::from_pretrained(source)?,
                };
                note_labels(model.labels());
                self.text_outputs(&model, || model.forward(ids))?
            }
            Kind::Sentences => {
                let model = SentenceEncoder::from_pretrained(source)?;
                self.adapt_and_save(&model)?;
                Named::from([("output".into(), model.encode(&input.metadata["texts"].lines().collect::<Vec<_>>())?)])
            }
            Kind::Resnet => {
                let model = ResNet::from_pretrained(source)?;
                self.adapt_and_save(&model)?;
                note_labels(model.labels());
                let picture = model.transform().apply(&input.tensors["picture"])?;
                let output = no_grad(|| model.forward(&input.tensors["images"]));
                Named::from([("output".into(), output), ("picture".into(), picture)])
            }
        };
        result.tensors = tensors;
        result.write(self.work.join("output.safetensors"))?;
        Ok(result)
    }
}

fn main() -> ExitCode {
    manual_seed(0);
    match Args::parse().run() {
        Ok(result) => {
            result.tensors.iter().for_each(|(name, tensor)| println!("{name} {}", tensor.sum().item()));
            ExitCode::SUCCESS
        }
        Err(refusal) => {
            eprintln!("{refusal}");
            ExitCode::from(REFUSED)
        }
    }
}
