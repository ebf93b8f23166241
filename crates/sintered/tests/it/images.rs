//! Image transforms, image files and folders of them.

use std::collections::HashSet;

use sintered::data::{ImageDataset, ImageTransform};
use sintered::io::TensorFile;
use sintered::prelude::*;

use crate::checks::{assert_near, values};
use crate::formats::fixture;

#[test]
fn resizing_gives_what_pytorch_gives_with_antialiasing() {
    let tensors = TensorFile::read(fixture("resized.npz")).unwrap().tensors;
    for (name, size) in [("smaller", (3, 4)), ("mixed", (10, 2))] {
        let bilinear = ImageTransform::new().resize(size);
        for (filter, transform) in [("bilinear", bilinear.clone()), ("bicubic", bilinear.bicubic())] {
            assert_near(&transform.apply(&tensors["image"]).unwrap(), &values(&tensors[&format!("{name}.{filter}")]));
        }
    }
    assert_eq!(ImageTransform::new().resize_shorter_side(4).apply(&tensors["image"]).unwrap().shape(), [1, 2, 4, 5]);
}

#[test]
fn crops_pads_and_normalisation_put_each_value_in_its_place() {
    let (image, new) = (Tensor::arange(1.0..13.0).reshape((2, 2, 3)), ImageTransform::new);
    let apply = |transform: ImageTransform| transform.apply(&image);
    assert_near(&apply(new().center_crop((2, 1))).unwrap(), &[2., 5., 8., 11.]);
    assert_near(&apply(new().center_crop((1, 6))).unwrap(), &[0., 1., 2., 3., 0., 0., 0., 7., 8., 9., 0., 0.]);
    assert_near(&apply(new().pad(1)).unwrap(), &values(&image.pad([1; 4], PadMode::Constant(0.0))));
    assert_near(&apply(new().center_crop(1).normalize(&[1.0, 2.0], &[2.0, 3.0])).unwrap(), &[0.5, 2.0]);
    assert_near(&new().apply(&Tensor::new([[[0u8, 51, 255]]])).unwrap(), &[0.0, 0.2, 1.0]);

    let cases = [
        (new().random_crop(3), "cannot crop"),
        (new().normalize(&[0.0; 3], &[1.0; 3]), "2 channels"),
        (new().resize(1 << 20), "limit"),
    ];
    for (transform, expected) in cases {
        assert!(apply(transform).unwrap_err().to_string().contains(expected));
    }
}

#[test]
fn random_steps_reach_every_outcome_and_repeat_with_the_seed() {
    let images = Tensor::arange(9).cast(DType::I32).reshape((1, 1, 3, 3)).expand([300, 1, 3, 3]);
    let outcomes = |transform: ImageTransform, seed| {
        let data = ImageDataset::new(images.clone(), Tensor::zeros([300])).unwrap().transform(transform);
        let batch = DataLoader::new(data, 300).seed(seed).iter().next().unwrap().unwrap().inputs;
        batch.unbind(0).iter().map(|image| (image * 100.0).cast(DType::I32).to_vec::<i32>()).collect::<Vec<_>>()
    };
    let shifts = || ImageTransform::new().random_crop(2).random_flip().random_vertical_flip();
    let seen: HashSet<_> = outcomes(shifts(), 1).into_iter().collect();
    assert!(seen.len() == 16 && seen.contains(&vec![700, 800, 400, 500]) && seen.contains(&vec![100, 0, 400, 300]));
    assert!(outcomes(shifts(), 1) == outcomes(shifts(), 1) && outcomes(shifts(), 1) != outcomes(shifts(), 2));

    // Parts of two or three pixels each way have their means at the half steps around the middle.
    let means: HashSet<_> =
        outcomes(ImageTransform::new().random_resized_crop(1, 0.4), 1).concat().into_iter().collect();
    assert!(means.len() >= 9 && means.iter().all(|mean| (199..=600).contains(mean)), "{means:?}");
}

#[cfg(feature = "image")]
mod folders {
    use std::fs;
    use std::path::Path;

    use image::{ImageFormat, Rgb, RgbImage};
    use sintered::data::{ImageFolder, read_image};

    use super::*;
    use crate::datasets::batch_of;

    fn put(root: &Path, name: &str, width: u32, format: ImageFormat) {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        RgbImage::from_fn(width, 40, |x, y| Rgb([255, x as u8, (y * x) as u8])).save_with_format(path, format).unwrap();
    }

    #[test]
    fn subfolders_are_classes_and_strays_are_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        put(root, "dog/2024/b.JPG", 3, ImageFormat::Png);
        put(root, "dog/a.bmp", 3, ImageFormat::Bmp);
        put(root, "cat/wide.webp", 9, ImageFormat::WebP);
        for stray in ["cat/._wide.webp", "cat/notes.png.txt", ".cache/a.png", "__MACOSX/a.png", "cover.png"] {
            put(root, stray, 1, ImageFormat::Png);
        }
        let data = ImageFolder::open(root).unwrap();
        assert_eq!((data.classes(), data.len()), (&["cat".to_owned(), "dog".into()][..], 3));
        let Batch { inputs, targets } = batch_of(&data, &[1, 2]).unwrap();
        assert_eq!((inputs.shape(), targets.to_vec::<i64>()), (&[2, 3, 40, 3][..], vec![1, 1]));
        assert_near(&(inputs.select(3, 2).select(2, 5) * 255.0), &[255., 2., 10., 255., 2., 10.]);

        let message = batch_of(&data, &[0, 2]).unwrap_err().to_string();
        assert!(message.contains("a.bmp") && message.contains("wide.webp") && message.contains("resize"), "{message}");
        assert!(data.clone().with_classes(&["cat"]).unwrap_err().to_string().contains("\"dog\" is not among"));
        let data = data.transform(ImageTransform::new().resize(2)).with_classes(&["dog", "emu", "cat"]).unwrap();
        assert_eq!(batch_of(&data, &[0, 2]).unwrap().targets.to_vec::<i64>(), [2, 0]);

        assert!(ImageFolder::open(root.join("cat")).unwrap_err().to_string().contains("no subfolders"));
        fs::create_dir(root.join("emu")).unwrap();
        assert!(ImageFolder::open(root).unwrap_err().to_string().contains("emu: this class holds no images"));
    }

    #[test]
    fn classes_are_the_same_on_every_system_and_splits_are_not_classes() {
        let folder = tempfile::tempdir().unwrap();
        let train = folder.path().join("train");
        for name in ["e\u{301}lan/a.png", "élan/b.png", "fox/a.png", "fox/@eaDir/a.png/thumbnail.png"] {
            put(&train, name, 1, ImageFormat::Png);
        }
        let data = ImageFolder::open(&train).unwrap();
        assert_eq!((data.classes(), data.len()), (&["fox".to_owned(), "élan".into()][..], 3));
        let data = data.with_classes(&["e\u{301}lan", "fox"]).unwrap();
        assert_eq!(data.files().map(|file| file.1).collect::<Vec<_>>(), [1, 0, 0]);

        put(folder.path(), "test/fox/a.png", 1, ImageFormat::Png);
        assert!(ImageFolder::open(folder.path()).unwrap_err().to_string().contains("are splits, not classes"));
    }

    #[test]
    fn an_unreadable_image_names_its_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a/bad.jpg");
        for format in [ImageFormat::Jpeg, ImageFormat::Png, ImageFormat::Gif, ImageFormat::Bmp] {
            put(folder.path(), "a/bad.jpg", 200, format);
            let whole = fs::read(&path).unwrap();
            assert_eq!(read_image(&path).unwrap().shape(), [3, 40, 200]);
            for bytes in [&whole[..whole.len() * 3 / 4], &whole[..20], b"", b"<html>"] {
                fs::write(&path, bytes).unwrap();
                let batch = batch_of(&ImageFolder::open(folder.path()).unwrap(), &[0]);
                let message = batch.expect_err(&format!("{} bytes of {format:?}", bytes.len())).to_string();
                assert!(message.contains("bad.jpg: it cannot be read as an image"), "{message}");
            }
        }
    }
}
