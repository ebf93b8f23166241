use super::{ConcreteVector, FlushDenormals, Isa, MAX_LANES, Simd, Vector};

#[test]
fn transposing_and_partial_moves_put_each_lane_in_its_place() {
    fn check<S: Simd>(s: S) {
        let n = S::LANES;
        let square: Vec<f32> = (0..n * n).map(|i| i as f32 + 1.0).collect();
        let mut rows: Vec<_> = square.chunks(n).map(|row| s.load(row)).collect();
        s.transpose(&mut rows);
        for (i, j) in itertools::iproduct!(0..n, 0..n) {
            assert_eq!(s.lanes(rows[i])[j], square[j * n + i]);
        }
        for count in 0..=n {
            let want: [f32; MAX_LANES] = std::array::from_fn(|lane| if lane < count { square[lane] } else { 0.0 });
            let mut stored = [0.0; MAX_LANES];
            s.store_partial(&mut stored[..count], s.load(&square));
            assert_eq!(stored, want);
            assert_eq!(s.lanes(s.load_partial(&square[..count])), want);
            assert_eq!(s.sum(s.first(count).and(s.load(&square))), want.iter().sum::<f32>());
            assert_eq!(s.first(count).any(), count > 0);
        }
    }
    Isa::available().for_each(|isa| with_simd!(isa, |s| check(s)));
}

#[test]
fn the_lanes_are_summed_in_the_same_order_on_every_set() {
    fn check<S: Simd>(s: S) {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..100 {
            let lanes: [f32; MAX_LANES] = std::array::from_fn(|_| (rng.f32() - 0.5) * 2f32.powi(rng.i32(0..20)));
            let v = s.load(&lanes);
            assert_eq!(s.sum(v), s.reduce(v, |a, b| a + b));
            assert_eq!(s.largest(v), s.reduce(v, f32::max));
        }
    }
    Isa::available().for_each(|isa| with_simd!(isa, |s| check(s)));
}

#[test]
fn a_set_is_chosen_by_name_and_an_unknown_name_lists_the_choices() {
    assert_eq!(Isa::named(" Scalar ").unwrap().name(), "scalar");
    assert_eq!(Isa::named("").unwrap().name(), Isa::available().next().unwrap().name());
    assert!(Isa::named("mmx").unwrap_err().0.ends_with("scalar, portable-16"));
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn denormals_are_flushed_only_while_the_guard_lives() {
    use std::hint::black_box;
    let halved = || black_box(black_box(f32::MIN_POSITIVE) / 2.0).to_bits();
    let flush = FlushDenormals::begin();
    assert_eq!(halved(), 0);
    drop(flush);
    assert_ne!(halved(), 0);
}
