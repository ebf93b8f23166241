//! Encodes the few x86-64 instructions that a map needs. Vector instructions are VEX for 8 lanes and EVEX for 16.
//!
//! The formats are those of Intel's Software Developer's Manual, volume 2, chapter 2. The tests decode every form with
//! `iced-x86`.

#[cfg(test)]
mod tests;

/// A general-purpose register, by its number.
#[derive(Clone, Copy, Debug)]
pub(super) enum Gpr {
    Rax = 0,
    Rcx = 1,
    Rdx = 2,
    Rsi = 6,
    Rdi = 7,
    R8 = 8,
    R9 = 9,
    R10 = 10,
    R11 = 11,
}

/// The operand of an instruction that may lie in memory.
#[derive(Clone, Copy)]
pub(super) enum RegisterOrMemory {
    /// A vector or mask register, by its number.
    Register(u8),
    General(Gpr),
    /// A base, an index and a displacement in bytes.
    Memory(Gpr, Option<Gpr>, usize),
    /// A base, an index, the bytes that each step of the index moves (1, 2 or 4), and a displacement in bytes.
    Element(Gpr, Gpr, usize, usize),
    /// This byte of the code itself. The instruction must have no immediate.
    Code(usize),
}

/// A vector instruction: its implied prefix and opcode map as VEX numbers them, its opcode, and its immediate.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct VectorOp {
    prefix: u8,
    map: u8,
    opcode: u8,
    immediate: Option<u8>,
    /// Whether its lanes have 64 bits.
    pub is_wide: bool,
}

const fn packed_float(opcode: u8) -> VectorOp {
    VectorOp { prefix: 0, map: 1, opcode, immediate: None, is_wide: false }
}

const fn with_66(map: u8, opcode: u8) -> VectorOp {
    VectorOp { prefix: 1, map, opcode, immediate: None, is_wide: false }
}

impl VectorOp {
    pub const fn with(self, immediate: u8) -> Self {
        Self { immediate: Some(immediate), ..self }
    }

    /// The form for `f64` of arithmetic, a comparison, a rounding, a broadcast or a blend by a mask.
    pub const fn of_doubles(self) -> Self {
        let has_next_opcode = matches!((self.map, self.opcode), (3, 0x08) | (2, 0x18));
        Self { prefix: 1, opcode: self.opcode + has_next_opcode as u8, is_wide: true, ..self }
    }
}

pub(super) const LOAD: VectorOp = packed_float(0x10);
pub(super) const STORE: VectorOp = packed_float(0x11);
pub(super) const SQRT: VectorOp = packed_float(0x51);
pub(super) const AND: VectorOp = packed_float(0x54);
pub(super) const OR: VectorOp = packed_float(0x56);
pub(super) const XOR: VectorOp = packed_float(0x57);
pub(super) const ADD: VectorOp = packed_float(0x58);
pub(super) const MUL: VectorOp = packed_float(0x59);
pub(super) const INT_TO_FLOAT: VectorOp = packed_float(0x5B);
pub(super) const SUB: VectorOp = packed_float(0x5C);
pub(super) const MIN: VectorOp = packed_float(0x5D);
pub(super) const DIV: VectorOp = packed_float(0x5E);
pub(super) const MAX: VectorOp = packed_float(0x5F);
pub(super) const EQUAL: VectorOp = packed_float(0xC2).with(0x00);
/// True where either side is NaN, unlike the other comparisons.
pub(super) const NOT_EQUAL: VectorOp = packed_float(0xC2).with(0x04);
pub(super) const LESS: VectorOp = packed_float(0xC2).with(0x11);
pub(super) const LESS_OR_EQUAL: VectorOp = packed_float(0xC2).with(0x12);
pub(super) const SHUFFLE: VectorOp = packed_float(0xC6);
pub(super) const INT_EQUAL: VectorOp = with_66(1, 0x76);
pub(super) const INT_SUB: VectorOp = with_66(1, 0xFA);
pub(super) const INT_ADD: VectorOp = with_66(1, 0xFE);
pub(super) const BROADCAST: VectorOp = with_66(2, 0x18);
pub(super) const ROUND: VectorOp = with_66(3, 0x08).with(8);
pub(super) const FLOOR: VectorOp = with_66(3, 0x08).with(9);
pub(super) const CEIL: VectorOp = with_66(3, 0x08).with(10);
pub(super) const TRUNC: VectorOp = with_66(3, 0x08).with(11);
/// `to = to · second + third` and `to = second · third + to`, and then both with the product negated.
pub(super) const MUL_ADD: [[VectorOp; 2]; 2] =
    [[with_66(2, 0xA8), with_66(2, 0xB8)], [with_66(2, 0xAC), with_66(2, 0xBC)]];

// For 8 lanes only.
pub(super) const MASKED_LOAD: VectorOp = with_66(2, 0x2C);
pub(super) const MASKED_STORE: VectorOp = with_66(2, 0x2E);
pub(super) const SHUFFLE_HALVES: VectorOp = with_66(3, 0x06);
pub(super) const BLEND_BY_VECTOR: VectorOp = with_66(3, 0x4A);

// For 16 lanes only.
pub(super) const BLEND_BY_MASK: VectorOp = with_66(2, 0x65);
pub(super) const SHUFFLE_QUARTERS: VectorOp = with_66(3, 0x23);
pub(super) const BROADCAST_WORD: VectorOp = with_66(2, 0x79);
pub(super) const MASK_TO_VECTOR: VectorOp = VectorOp { prefix: 2, ..with_66(2, 0x38) };
pub(super) const VECTOR_TO_MASK: VectorOp = VectorOp { prefix: 2, ..with_66(2, 0x39) };
/// A load and a store each: of the low 8 and the low 16 bits of each lane, and of its float as an `f16`.
pub(super) const MOVE_BYTES: [VectorOp; 2] = [with_66(2, 0x31), VectorOp { prefix: 2, ..with_66(2, 0x31) }];
pub(super) const MOVE_WORDS: [VectorOp; 2] = [with_66(2, 0x33), VectorOp { prefix: 2, ..with_66(2, 0x33) }];
pub(super) const MOVE_HALVES: [VectorOp; 2] = [with_66(2, 0x13), with_66(3, 0x1D).with(0)];

/// The mask register of a 16-lane instruction, and what becomes of the lanes that it leaves out.
#[derive(Clone, Copy)]
pub(super) enum Masking {
    Merging(u8),
    Zeroing(u8),
}

/// Which way each 32-bit lane is shifted. The number extends the opcode.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shift {
    RightKeepingSign = 4,
    Left = 6,
}

/// Arithmetic on a general-purpose register and a number.
#[derive(Clone, Copy)]
pub(super) enum Arithmetic {
    Add = 0,
    Sub = 5,
    Compare = 7,
}

/// When a jump is taken. The comparison before it is unsigned.
#[derive(Clone, Copy)]
pub(super) enum Condition {
    Below = 0x82,
    NotBelow = 0x83,
    Equal = 0x84,
    NotEqual = 0x85,
}

pub(super) struct Assembler {
    pub bytes: Vec<u8>,
    pub lanes: usize,
}

impl RegisterOrMemory {
    /// The bits of its registers that ModRM has no room for, which prefixes call X and B.
    fn extensions(self) -> u8 {
        match self {
            Self::Register(number) => number >> 3,
            Self::General(register) => register as u8 >> 3,
            Self::Memory(base, index, _) => (index.map_or(0, |index| index as u8 >> 3) << 1) | (base as u8 >> 3),
            Self::Element(base, index, ..) => Self::Memory(base, Some(index), 0).extensions(),
            Self::Code(_) => 0,
        }
    }
}

impl Assembler {
    /// An instruction on whole vectors. `first` is the destination, but for a store. An absent `second` is 0.
    pub fn vector(&mut self, instruction: VectorOp, first: u8, second: u8, third: RegisterOrMemory) {
        self.masked(instruction, Masking::Merging(0), first, second, third);
    }

    /// As [`Assembler::vector`], under a mask register. Only 16 lanes have those.
    pub fn masked(&mut self, instruction: VectorOp, masking: Masking, first: u8, second: u8, third: RegisterOrMemory) {
        const VEX: u8 = 0xC4;
        const EVEX: u8 = 0x62;
        // In VEX this bit selects 256-bit vectors. In EVEX it is always set, and another selects 512 bits.
        const VEX_256: u8 = 0b100;
        const EVEX_512: u8 = 0x40;
        const ZEROING: u8 = 0x80;

        // ModRM holds three bits of a register's number. The prefix holds the others, and all of `second`, inverted.
        let VectorOp { prefix, map, opcode, immediate, is_wide } = instruction;
        let rxb = !((first >> 3 << 2) | third.extensions()) << 5;
        let vvvv = (!second & 15) << 3;
        if self.lanes == 8 {
            self.emit(&[VEX, rxb | map, vvvv | VEX_256 | prefix, opcode]);
        } else {
            let (first_bit_4, second_bit_4) = (!first & 16, (!second & 16) >> 1);
            let mask = match masking {
                Masking::Merging(mask) => mask,
                Masking::Zeroing(mask) => ZEROING | mask,
            };
            self.emit(&[
                EVEX,
                rxb | first_bit_4 | map,
                u8::from(is_wide) << 7 | vvvv | VEX_256 | prefix,
                EVEX_512 | second_bit_4 | mask,
                opcode,
            ]);
        }
        self.operands(first, third);
        self.emit(immediate.as_slice());
    }

    /// Shifts each lane of `from` by `bits` into `to`.
    pub fn shift(&mut self, shift: Shift, bits: u8, to: u8, from: u8) {
        self.vector(with_66(1, 0x72).with(bits), shift as u8, to, RegisterOrMemory::Register(from));
    }

    #[inline(never)]
    fn emit(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Writes the ModRM byte and what follows it. Displacements always have 32 bits, since EVEX would scale one of 8.
    fn operands(&mut self, register: u8, other: RegisterOrMemory) {
        const DIRECT: u8 = 0xC0;
        const SIB_AND_DISPLACEMENT: u8 = 0x84;
        const RIP_RELATIVE: u8 = 0x05;
        const NO_INDEX: u8 = 4;

        let register = (register & 7) << 3;
        match other {
            RegisterOrMemory::Register(number) => self.emit(&[DIRECT | register | (number & 7)]),
            RegisterOrMemory::General(number) => self.emit(&[DIRECT | register | (number as u8 & 7)]),
            RegisterOrMemory::Memory(base, index, displacement) => {
                let index = index.map_or(NO_INDEX, |index| index as u8 & 7);
                self.emit(&[SIB_AND_DISPLACEMENT | register, (index << 3) | (base as u8 & 7)]);
                self.number(displacement);
            }
            RegisterOrMemory::Element(base, index, bytes, displacement) => {
                let scale = (bytes.ilog2() as u8) << 6;
                self.emit(&[SIB_AND_DISPLACEMENT | register, scale | ((index as u8 & 7) << 3) | (base as u8 & 7)]);
                self.number(displacement);
            }
            RegisterOrMemory::Code(at) => {
                self.emit(&[RIP_RELATIVE | register]);
                self.distance(at);
            }
        }
    }

    fn number(&mut self, number: usize) {
        self.emit(&i32::try_from(number).expect("a routine is small").to_le_bytes());
    }

    /// How far `target` is from the end of these four bytes.
    fn distance(&mut self, target: usize) {
        self.emit(&(target.wrapping_sub(self.bytes.len() + 4) as u32).to_le_bytes());
    }

    /// An instruction on 64-bit general-purpose registers.
    fn general(&mut self, opcode: u8, register: u8, other: RegisterOrMemory) {
        const REX_W: u8 = 0x48;
        self.emit(&[REX_W | (register >> 3 << 2) | other.extensions(), opcode]);
        self.operands(register, other);
    }

    pub fn load(&mut self, to: Gpr, from: RegisterOrMemory) {
        self.general(0x8B, to as u8, from);
    }

    pub fn add_to(&mut self, to: RegisterOrMemory, term: Gpr) {
        self.general(0x01, term as u8, to);
    }

    pub fn clear(&mut self, register: Gpr) {
        self.general(0x31, register as u8, RegisterOrMemory::General(register));
    }

    pub fn arithmetic(&mut self, arithmetic: Arithmetic, register: Gpr, number: usize) {
        self.general(0x81, arithmetic as u8, RegisterOrMemory::General(register));
        self.number(number);
    }

    /// Jumps back to an earlier byte.
    pub fn jump_back(&mut self, condition: Condition, target: usize) {
        self.emit(&[0x0F, condition as u8]);
        self.distance(target);
    }

    /// Jumps forwards, to where [`Assembler::bind_here`] is called with the result.
    pub fn jump_forward(&mut self, condition: Condition) -> usize {
        self.jump_back(condition, 0);
        self.bytes.len()
    }

    pub fn bind_here(&mut self, from: usize) {
        let distance = (self.bytes.len() - from) as u32;
        self.bytes[from - 4..from].copy_from_slice(&distance.to_le_bytes());
    }

    /// `endbr64`, where an indirect call may land.
    pub fn enter(&mut self) {
        self.emit(&[0xF3, 0x0F, 0x1E, 0xFA]);
    }

    /// `vzeroupper` and `ret`.
    pub fn leave(&mut self) {
        self.emit(&[0xC5, 0xF8, 0x77, 0xC3]);
    }
}
