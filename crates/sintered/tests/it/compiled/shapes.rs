//! A function whose shapes vary keeps its plans by their memory.

use std::sync::Mutex;

use sintered::prelude::*;

#[test]
fn hundreds_of_lengths_are_each_compiled_once() {
    let f = compile(|x: &Tensor| (x * 2.0).sum());
    for len in (1..=300).cycle().take(900) {
        assert_eq!(f.call(&Tensor::ones([len])).item(), 2.0 * len as f64);
    }
    assert_eq!((f.stats().traces(), f.stats().hits(), f.stats().plans()), (300, 600, 300));
}

#[test]
fn constants_that_only_one_plan_holds_count_against_the_cache_and_shared_ones_do_not() {
    let plans_kept = |constant: &(dyn Fn() -> Tensor + Sync)| {
        let f = compile(|x: &Tensor| x + constant().narrow(0, 0, x.size(0)));
        (1..=48).for_each(|len| drop(f.call(&Tensor::ones([len]))));
        f.stats().plans()
    };
    // 48 of these would take 336 MB.
    let table = || Tensor::from_vec(vec![0f32; 7 << 18], [7 << 18]);
    let shared = table();
    assert_eq!(plans_kept(&|| shared.clone()), 48);
    assert!((32..40).contains(&plans_kept(&table)));
}

#[test]
fn eager_when_full_alone_fills_the_cache_at_32_plans() {
    let f = compile(|x: &Tensor| x.sum()).eager_when_full(true);
    (1..=40).for_each(|len| assert_eq!(f.call(&Tensor::ones([len])).item(), len as f64));
    assert_eq!((f.stats().traces(), f.stats().plans()), (32, 32));
}

#[test]
fn a_changed_capture_is_found_in_a_late_plan_too() {
    let factor = Mutex::new(2.0);
    let f = compile(|x: &Tensor| x * *factor.lock().unwrap());
    (1..=40).for_each(|len| drop(f.call(&Tensor::ones([len]))));
    *factor.lock().unwrap() = 3.0;
    let error = (0..20).find_map(|_| f.try_call(&Tensor::ones([40])).err()).unwrap();
    assert!(error.to_string().contains("changed from 2.0 to 3.0"), "{error}");
}

#[test]
fn plans_that_borrow_a_larger_arena_give_eager_results() {
    manual_seed(0);
    let w = Tensor::randn([64, 64]) * 0.1;
    let f = |x: &Tensor| x.matmul(&w).softmax(0).matmul(&w);
    let compiled = compile(f);
    for rows in [20_000, 5_000, 11_000, 30_000, 5_000] {
        let x = Tensor::randn([rows, 64]);
        assert!((compiled.call(&x) - f(&x)).abs().max().item() < 1e-6, "{rows} rows");
    }
}
