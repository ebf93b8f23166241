//! Making the traces at all sizes choose the same ONNX form for an op.
//!
//! Some ops have a general form, and a better one that needs a condition: a sum can stay in `f32` if it is short. The
//! condition may hold at one size of a free axis and not at another, but all traces must give the same nodes. So the
//! special form is taken only while its condition has held in every trace. When a trace is the first to break a
//! condition, the earlier traces are made again, and take the general form too.

/// The conditions that lowering has asked about. One is known by its position among the questions of a trace.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Invariants {
    /// The value that each has had in all traces, or `None` once it is broken.
    values: Vec<Option<usize>>,
    /// The position of the present trace's next question.
    next: usize,
}

impl Invariants {
    /// The same knowledge, for the start of another trace.
    pub fn for_next_trace(&self) -> Self {
        Self { values: self.values.clone(), next: 0 }
    }

    /// Whether `value` is present, and was the same at this point of every earlier trace.
    pub fn is_same_in_all_traces(&mut self, value: Option<usize>) -> bool {
        if self.next == self.values.len() {
            self.values.push(value);
        }
        let known = &mut self.values[self.next];
        self.next += 1;
        if *known != value {
            *known = None;
        }
        known.is_some()
    }

    /// Whether `condition` holds, and held at this point of every earlier trace.
    pub fn holds_in_all_traces(&mut self, condition: bool) -> bool {
        self.is_same_in_all_traces(condition.then_some(0))
    }
}
