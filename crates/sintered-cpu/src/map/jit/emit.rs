//! Turns recorded instructions into the machine code of a loop over rows and columns, which has the signature
//! [`super::routine::RoutineFn`].
//!
//! A row is done several vectors at a time, with their instructions interleaved to hide each other's latency; then one
//! at a time; and then one under a mask. Only registers that the caller saves are used, and no stack.

use sintered_ir::DType;

use super::record::{NodeOp, VectorNode};
use super::registers::{AllocatedStep, RegisterPlan, allocate};
use super::x86::RegisterOrMemory::{Code, Element, General, Memory, Register};
use super::x86::{self, Arithmetic, Assembler, Condition, Gpr, Masking, RegisterOrMemory};

// The arguments, in the order of the System V convention.
const STREAMS: Gpr = Gpr::Rdi;
const UNIFORMS: Gpr = Gpr::Rsi;
const ROWS: Gpr = Gpr::Rdx;
const COLUMNS: Gpr = Gpr::Rcx;
const SCRATCH: Gpr = Gpr::R8;
const TAIL: RegisterOrMemory = Memory(Gpr::R9, None, 0);

/// The elements of the row that are done, and those that are left.
const DONE: Gpr = Gpr::R10;
const LEFT: Gpr = Gpr::R11;
const POINTER: Gpr = Gpr::Rax;

/// The first vector registers serve within one step: three for its scalar arguments, and a spare.
const SPARE: u8 = 3;
/// The mask registers.
const CONDITION: u8 = 1;
const TAIL_MASK: u8 = 2;

pub(super) struct MachineCode {
    /// Constants, and then instructions from `entry` on.
    pub bytes: Vec<u8>,
    pub entry: usize,
    /// The floats of scratch memory that it needs.
    pub scratch: usize,
}

struct Emitter<'a> {
    code: Assembler,
    nodes: &'a [VectorNode],
    /// The registers in a group.
    unroll: u8,
    /// The streams that take the sum of each row. Scratch memory starts with room for a running sum for each.
    row_sums: Vec<usize>,
    /// The group whose registers hold those sums instead, if they fit. Adding to memory would wait for each store.
    row_sum_group: Option<u8>,
}

/// What one iteration of a loop covers.
#[derive(Clone, Copy)]
enum Iteration {
    Vectors(u8),
    Tail,
}

pub(super) fn emit(nodes: &[VectorNode], streams: usize, lanes: usize) -> MachineCode {
    // With the four that serve within a step, these fill the 32 or 16 vector registers.
    let (unroll, groups) = if lanes == 16 { (4, 7) } else { (2, 6) };
    // The constants come first, each at eight times its node's number.
    let entry = (8 * nodes.len()).next_multiple_of(64);
    let (mut bytes, mut row_sums) = (vec![0; entry], Vec::new());
    for (id, node) in nodes.iter().enumerate() {
        match node.op {
            NodeOp::Constant(bits) => bytes[8 * id..][..4].copy_from_slice(&bits.to_le_bytes()),
            NodeOp::ConstantDouble(bits) => bytes[8 * id..][..8].copy_from_slice(&bits.to_le_bytes()),
            NodeOp::AddToRow(stream) => row_sums.push(stream),
            _ => {}
        }
    }
    let row_sum_group = (1..=usize::from(unroll)).contains(&row_sums.len()).then_some(groups - 1);
    let plan = allocate(nodes, row_sum_group.unwrap_or(groups).into());
    let scratch = (row_sums.len() + plan.slots * usize::from(unroll)) * lanes;
    let mut emitter = Emitter { code: Assembler { bytes, lanes }, nodes, unroll, row_sums, row_sum_group };
    emitter.rows(&plan, streams);
    MachineCode { bytes: emitter.code.bytes, entry, scratch }
}

impl Emitter<'_> {
    fn has_masks(&self) -> bool {
        self.code.lanes == 16
    }

    fn bytes(&self, vectors: usize) -> usize {
        vectors * self.code.lanes * size_of::<f32>()
    }

    fn rows(&mut self, plan: &RegisterPlan, streams: usize) {
        self.code.enter();
        if self.has_masks() {
            self.code.vector(x86::LOAD, SPARE, 0, TAIL);
            self.code.vector(x86::VECTOR_TO_MASK, TAIL_MASK, 0, Register(SPARE));
        }
        let row = self.code.bytes.len();
        for sum in 0..self.row_sums.len() {
            self.code.vector(x86::XOR, SPARE, SPARE, Register(SPARE));
            self.code.vector(x86::STORE, SPARE, 0, self.running_sum(sum));
        }
        self.columns(plan);
        (0..self.row_sums.len()).for_each(|sum| self.store_row_sum(sum));
        for stream in 0..streams {
            self.code.load(POINTER, Memory(STREAMS, None, 16 * stream + 8));
            self.code.add_to(Memory(STREAMS, None, 16 * stream), POINTER);
        }
        self.code.arithmetic(Arithmetic::Sub, ROWS, 1);
        self.code.jump_back(Condition::NotEqual, row);
        self.code.leave();
    }

    fn columns(&mut self, plan: &RegisterPlan) {
        self.code.clear(DONE);
        self.code.load(LEFT, General(COLUMNS));
        for vectors in [self.unroll, 1] {
            let elements = usize::from(vectors) * self.code.lanes;
            self.code.arithmetic(Arithmetic::Compare, LEFT, elements);
            let top = self.code.jump_forward(Condition::Below);
            plan.steps.iter().for_each(|step| self.step(step, Iteration::Vectors(vectors)));
            self.code.arithmetic(Arithmetic::Add, DONE, elements);
            self.code.arithmetic(Arithmetic::Sub, LEFT, elements);
            self.code.arithmetic(Arithmetic::Compare, LEFT, elements);
            self.code.jump_back(Condition::NotBelow, top);
            self.code.bind_here(top);
        }
        self.code.arithmetic(Arithmetic::Compare, LEFT, 0);
        let tail = self.code.jump_forward(Condition::Equal);
        plan.steps.iter().for_each(|step| self.step(step, Iteration::Tail));
        self.code.bind_here(tail);
    }

    /// Adds up the lanes of a running sum, and stores a whole vector of the result.
    fn store_row_sum(&mut self, sum: usize) {
        let across = match self.has_masks() {
            true => &[x86::SHUFFLE_QUARTERS.with(0x4E), x86::SHUFFLE_QUARTERS.with(0xB1)][..],
            false => &[x86::SHUFFLE_HALVES.with(1)],
        };
        self.code.vector(x86::LOAD, 0, 0, self.running_sum(sum));
        for &swap in across.iter().chain(&[x86::SHUFFLE.with(0x4E), x86::SHUFFLE.with(0xB1)]) {
            self.code.vector(swap, SPARE, 0, Register(0));
            self.code.vector(x86::ADD, 0, 0, Register(SPARE));
        }
        self.point_at(self.row_sums[sum]);
        self.code.vector(x86::STORE, 0, 0, Memory(POINTER, None, 0));
    }

    fn running_sum(&self, sum: usize) -> RegisterOrMemory {
        self.row_sum_group.map_or(self.scratch(sum), |group| Register(self.register(group, sum as u8)))
    }

    fn scratch(&self, vector: usize) -> RegisterOrMemory {
        Memory(SCRATCH, None, self.bytes(vector))
    }

    fn point_at(&mut self, stream: usize) {
        self.code.load(POINTER, Memory(STREAMS, None, 16 * stream));
    }

    fn register(&self, group: u8, vector: u8) -> u8 {
        SPARE + 1 + group * self.unroll + vector
    }

    fn step(&mut self, step: &AllocatedStep, iteration: Iteration) {
        let vectors = if let Iteration::Vectors(vectors) = iteration { vectors } else { 1 };
        match *step {
            AllocatedStep::Spill { group, slot } | AllocatedStep::Reload { group, slot } => {
                let instruction = if let AllocatedStep::Spill { .. } = step { x86::STORE } else { x86::LOAD };
                for vector in 0..vectors {
                    let home =
                        self.scratch(self.row_sums.len() + slot * usize::from(self.unroll) + usize::from(vector));
                    self.code.vector(instruction, self.register(group, vector), 0, home);
                }
            }
            AllocatedStep::Compute { node, ref arguments, result } => {
                let (op, ids) = (self.nodes[node].op, self.nodes[node].arguments());
                // Scalar arguments are broadcast once, into the first registers, and serve every vector.
                let (mut registers, mut scalars) = ([0; 4], 0);
                for (at, &id) in ids.iter().enumerate() {
                    if arguments[at].is_none() {
                        assert!(scalars < SPARE, "a node has at most three scalar arguments");
                        self.broadcast(id, scalars);
                        registers[at] = scalars;
                        scalars += 1;
                    }
                }
                if let NodeOp::Load(stream, _) | NodeOp::LoadOne(stream, _) | NodeOp::Store(stream, _) = op {
                    self.point_at(stream);
                }
                for vector in 0..vectors {
                    for (register, group) in registers.iter_mut().zip(arguments) {
                        if let Some(group) = *group {
                            *register = self.register(group, vector);
                        }
                    }
                    self.compute(op, self.register(result, vector), &registers[..ids.len()], vector, iteration);
                }
                if let NodeOp::AddToRow(stream) = op {
                    let sum = self.running_sum(self.row_sums.iter().take_while(|&&other| other != stream).count());
                    self.code.vector(x86::ADD, SPARE, SPARE, sum);
                    self.code.vector(x86::STORE, SPARE, 0, sum);
                }
            }
        }
    }

    fn broadcast(&mut self, id: usize, to: u8) {
        let (instruction, from) = match self.nodes[id].op {
            NodeOp::Uniform(index) => (x86::BROADCAST, Memory(UNIFORMS, None, 4 * index)),
            NodeOp::UniformDouble(index) => (x86::BROADCAST.of_doubles(), Memory(UNIFORMS, None, 8 * index)),
            NodeOp::ConstantDouble(_) => (x86::BROADCAST.of_doubles(), Code(8 * id)),
            _ => (x86::BROADCAST, Code(8 * id)),
        };
        self.code.vector(instruction, to, 0, from);
    }

    /// One vector's share of a node. The terms of a row's sum are gathered in the spare register.
    fn compute(&mut self, op: NodeOp, to: u8, arguments: &[u8], vector: u8, iteration: Iteration) {
        let (masks, first_element) = (self.has_masks(), usize::from(vector) * self.code.lanes);
        let code = &mut self.code;
        match (op, arguments) {
            (NodeOp::Load(_, dtype), []) | (NodeOp::Store(_, dtype), [_]) => {
                let element = Element(POINTER, DONE, dtype.size(), first_element * dtype.size());
                let [load, store] = match dtype {
                    DType::Bool => x86::MOVE_BYTES,
                    DType::BF16 => x86::MOVE_WORDS,
                    DType::F16 => x86::MOVE_HALVES,
                    _ => [x86::LOAD, x86::STORE],
                };
                let (plain, masked, masking, register) = match *arguments {
                    [from] => (store, x86::MASKED_STORE, Masking::Merging(TAIL_MASK), from),
                    _ => (load, x86::MASKED_LOAD, Masking::Zeroing(TAIL_MASK), to),
                };
                match iteration {
                    Iteration::Vectors(_) => code.vector(plain, register, 0, element),
                    Iteration::Tail if masks => code.masked(plain, masking, register, 0, element),
                    Iteration::Tail => {
                        code.vector(x86::LOAD, SPARE, 0, TAIL);
                        code.vector(masked, register, SPARE, element);
                    }
                }
            }
            (NodeOp::LoadOne(_, dtype), []) => {
                let broadcast = match dtype.size() {
                    2 => x86::BROADCAST_WORD,
                    4 => x86::BROADCAST,
                    _ => x86::BROADCAST.of_doubles(),
                };
                code.vector(broadcast, to, 0, Memory(POINTER, None, 0));
            }
            (NodeOp::AddToRow(_), &[a]) => match iteration {
                Iteration::Tail => code.vector(x86::AND, SPARE, a, TAIL),
                Iteration::Vectors(_) if vector == 0 => code.vector(x86::LOAD, SPARE, 0, Register(a)),
                Iteration::Vectors(_) => code.vector(x86::ADD, SPARE, SPARE, Register(a)),
            },
            (NodeOp::Unary(instruction), &[a]) => code.vector(instruction, to, 0, Register(a)),
            (NodeOp::Shift(way, bits), &[a]) => code.shift(way, bits, to, a),
            (NodeOp::Compare(how), &[a, b]) if masks => {
                code.vector(how, CONDITION, a, Register(b));
                code.vector(x86::MASK_TO_VECTOR, to, 0, Register(CONDITION));
            }
            (NodeOp::Binary(instruction) | NodeOp::Compare(instruction), &[a, b]) => {
                code.vector(instruction, to, a, Register(b));
            }
            (NodeOp::MulAdd { negated }, &[a, b, c]) => {
                let [over_factor, over_term] = x86::MUL_ADD[usize::from(negated)];
                if to == a || to == b {
                    return code.vector(over_factor, to, if to == a { b } else { a }, Register(c));
                }
                if to != c {
                    code.vector(x86::LOAD, to, 0, Register(c));
                }
                code.vector(over_term, to, a, Register(b));
            }
            (NodeOp::Select, &[mask, yes, no]) if masks => {
                code.vector(x86::VECTOR_TO_MASK, CONDITION, 0, Register(mask));
                code.masked(x86::BLEND_BY_MASK, Masking::Merging(CONDITION), to, no, Register(yes));
            }
            (NodeOp::Select, &[mask, yes, no]) => {
                code.vector(x86::BLEND_BY_VECTOR.with(mask << 4), to, no, Register(yes))
            }
            (NodeOp::SelectWhere(how), &[a, b, yes, no]) if masks => {
                let blend = if how.is_wide { x86::BLEND_BY_MASK.of_doubles() } else { x86::BLEND_BY_MASK };
                code.vector(how, CONDITION, a, Register(b));
                code.masked(blend, Masking::Merging(CONDITION), to, no, Register(yes));
            }
            (NodeOp::SelectWhere(how), &[a, b, yes, no]) => {
                code.vector(how, SPARE, a, Register(b));
                self.compute(NodeOp::Select, to, &[SPARE, yes, no], vector, iteration);
            }
            _ => unreachable!("each action has its number of arguments, and scalars are not computed"),
        }
    }
}
