//! Transfer learning: a ResNet that was trained on ImageNet learns the classes of a folder of pictures.
//!
//!     cargo run --release --features hub --example transfer -- FOLDER --out MODEL
//!     cargo run --release --features hub --example classify -- --model MODEL IMAGE

use std::path::PathBuf;

use clap::Parser;
use sintered::data::ImageFolder;
use sintered::{Error, Result};
use sintered_models::prelude::*;

const BATCH: usize = 16;

/// Trains a new head, and then the whole network more gently. Every fifth picture is held out.
#[derive(Parser)]
struct Args {
    /// A folder with a subfolder of pictures for each class
    folder: PathBuf,
    /// The folder for the new model
    #[arg(long, default_value = "runs/transfer")]
    out: PathBuf,
    /// A ResNet's folder or name
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: PathBuf,
    /// Epochs of training the head alone
    #[arg(long, default_value_t = 3)]
    head_epochs: usize,
    /// Epochs of training everything, after those
    #[arg(long, default_value_t = 2)]
    full_epochs: usize,
    /// Where to run: cpu, cuda, cuda:N or best
    #[arg(long, default_value = "cpu")]
    device: Device,
}

fn main() -> Result<()> {
    let args = Args::parse();
    manual_seed(0);
    let pictures = ImageFolder::open(&args.folder)?;
    let (held_out, kept): (Vec<_>, Vec<_>) = (0..pictures.len()).partition(|index| index % 5 == 4);
    if held_out.is_empty() || pictures.classes().len() < 2 {
        return Err(Error::file(&args.folder, "it needs at least two classes and five pictures"));
    }
    let source = Source::new(&args.model).weights(WeightFormat::F32);
    let model = ResNet::from_pretrained(source)?.with_new_head(pictures.classes());
    model.to_device(args.device)?;
    println!("{} pictures to train on and {} held out, of {:?}", kept.len(), held_out.len(), model.labels());
    // The folder is made now, so that a bad path is found before the training and not after it.
    std::fs::create_dir_all(&args.out).map_err(|cause| Error::file(&args.out, cause))?;

    let (tests, loader) = (held_out.len(), |transform, indices| {
        let part = pictures.clone().transform(transform).subset(indices)?;
        Ok::<_, Error>(DataLoader::new(part, BATCH).workers(2).device(args.device))
    });
    let (train, test) = (loader(model.training_transform(), kept)?.shuffle(true), loader(model.transform(), held_out)?);

    // The model stays in evaluation mode: batches this small would spoil batch norm's statistics.
    let opt = AdamW::new(model.parameters(), 3e-3);
    let step = compile(|batch: &Batch| {
        let loss = cross_entropy(&model.forward(&batch.inputs), &batch.targets);
        opt.zero_grad();
        loss.backward();
        opt.step();
        loss
    });
    let hits = |batch: Batch| no_grad(|| model.forward(&batch.inputs)).argmax(-1).eq(&batch.targets).sum().item();
    model.freeze();
    model.head().unfreeze();
    for epoch in 0..args.head_epochs + args.full_epochs {
        if epoch == args.head_epochs {
            model.unfreeze();
            opt.set_lr(3e-5);
        }
        let losses: Vec<_> = train.iter().map(|batch| Ok(step.call(&batch?).item())).collect::<Result<_>>()?;
        let right: f64 = test.iter().map(|batch| batch.map(hits)).sum::<Result<_>>()?;
        let (loss, accuracy) = (losses.iter().sum::<f64>() / losses.len() as f64, 100.0 * right / tests as f64);
        println!("epoch {}: loss {loss:.4}, held-out accuracy {accuracy:.1}%", epoch + 1);
    }
    model.save_pretrained(&args.out)?;
    eprintln!("The model is in {}", args.out.display());
    Ok(())
}
