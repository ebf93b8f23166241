//! The `pinn` workloads: a physics-informed network solves Poisson's equation, with zeros round the unit square.

use sintered::prelude::*;

use super::{Pair, Workload};

#[derive(Module)]
pub struct Pinn {
    net: Sequential,
}

impl Pinn {
    pub fn new(hidden: usize, layers: usize) -> Self {
        let mut net = Sequential::new();
        for layer in 0..layers {
            net.push(Linear::new(if layer == 0 { 2 } else { hidden }, hidden));
            net.push(Tanh);
        }
        Self { net: net.then(Linear::new(hidden, 1)) }
    }
}

impl Workload<Pair> for Pinn {
    fn loss(&self, batch: &Batch<Pair>) -> Tensor {
        let [interior, boundary] = &batch.inputs;
        let x = interior.with_grad();
        // Each point's result depends on that point alone, so the gradient of the sum has every point's derivatives.
        let derivatives = |u: &Tensor| Backward::new(&u.sum()).create_graph(true).grad(&[&x]).remove(0);
        let gradient = derivatives(&self.net.forward(&x));
        let [u_xx, u_yy] = [0, 1].map(|axis| derivatives(&gradient.select(1, axis)).select(1, axis));
        mse_loss(&(u_xx + u_yy), &batch.targets) + self.net.forward(boundary).square().mean()
    }
}
