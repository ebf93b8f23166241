//! Which public function each of PyTorch's ops is, with one module for each family of the corpus.
//!
//! A panic at a line of these modules counts as the library's refusal, so nothing here may panic by itself.

use sintered::Tensor;

use crate::args::Args;
use crate::run::Mode;

#[derive(Clone, Copy)]
pub enum Op {
    /// One call, which gets the arguments named in `updated` as buffers.
    Call { call: fn(&Args) -> Vec<Tensor>, updated: &'static [&'static str] },
    /// Many calls that share state, such as the steps of an optimiser.
    Steps(fn(&Args, Mode) -> Vec<Tensor>),
}

/// What an op returns, as a list.
trait Results {
    fn list(self) -> Vec<Tensor>;
}

impl Results for Tensor {
    fn list(self) -> Vec<Tensor> {
        vec![self]
    }
}

impl Results for (Tensor, Tensor) {
    fn list(self) -> Vec<Tensor> {
        vec![self.0, self.1]
    }
}

impl Results for Vec<Tensor> {
    fn list(self) -> Vec<Tensor> {
        self
    }
}

/// Defines a family's `find`, for ops that update nothing.
macro_rules! family {
    (|$args:ident| $($name:literal => $result:expr,)*) => {
        pub fn find(name: &str) -> Option<super::Op> {
            let call: fn(&crate::args::Args) -> Vec<sintered::Tensor> = match name {
                $($name => |$args| super::Results::list($result),)*
                _ => return None,
            };
            Some(super::Op::Call { call, updated: &[] })
        }
    };
}

mod conv;
mod index;
mod loss;
mod matmul;
mod norm;
mod optim;
mod pointwise;
mod pool;
mod recurrent;
mod reduce;
mod schedule;
mod shape;
mod transformer;

/// `None` for an op that the library does not have.
pub fn find(op: &str) -> Option<Op> {
    let families = [
        conv::find,
        index::find,
        index::find_one_hot,
        loss::find,
        matmul::find,
        norm::find,
        optim::find,
        pointwise::find,
        pool::find,
        recurrent::find,
        reduce::find,
        schedule::find,
        shape::find,
        transformer::find,
    ];
    let name = op.replace("nn.functional.", "F.");
    families.iter().find_map(|find| find(&name))
}
