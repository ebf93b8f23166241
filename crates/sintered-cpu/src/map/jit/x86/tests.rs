//! Decodes what the assembler writes with `iced-x86`, and compares it with the assembly that was meant.

use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter, MemorySizeOptions};
use itertools::iproduct;

use super::*;

const GENERAL: [Gpr; 9] = [Gpr::Rax, Gpr::Rcx, Gpr::Rdx, Gpr::Rsi, Gpr::Rdi, Gpr::R8, Gpr::R9, Gpr::R10, Gpr::R11];
/// None, the ends of 8 bits, the ends of 8 bits as EVEX scales them, and the end of 32 bits.
const DISPLACEMENTS: [usize; 8] = [0, 4, 64, 127, 128, 127 * 64, 128 * 64, i32::MAX as usize];
/// The bytes of constants before the code.
const START: usize = 256;

/// Asserts that `write` gives exactly the instructions of `want`, in Intel's syntax and separated by semicolons.
#[track_caller]
fn check(lanes: usize, want: &str, write: impl FnOnce(&mut Assembler)) {
    let mut code = Assembler { bytes: vec![0; START], lanes };
    write(&mut code);

    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_number_base(iced_x86::NumberBase::Decimal);
    options.set_memory_size_options(MemorySizeOptions::Never);
    options.set_show_branch_size(false);
    options.set_branch_leading_zeros(false);
    let mut got = String::new();
    for instruction in Decoder::with_ip(64, &code.bytes[START..], START as u64, DecoderOptions::NONE) {
        got += if got.is_empty() { "" } else { "; " };
        formatter.format(&instruction, &mut got);
    }
    assert_eq!(got, want, "from {:02x?}", &code.bytes[START..]);
}

/// Every vector register of a width, with its name.
fn vectors(lanes: usize) -> Vec<(u8, String)> {
    let (count, family) = if lanes == 8 { (16, "ymm") } else { (32, "zmm") };
    (0..count).map(|number| (number, format!("{family}{number}"))).collect()
}

/// A register for each value of the bits that the prefix holds, and for both ends of those that ModRM holds.
fn sample_vectors(lanes: usize) -> Vec<(u8, String)> {
    vectors(lanes).into_iter().filter(|(number, _)| [0, 7, 10, 15, 21, 24, 31].contains(number)).collect()
}

fn name(register: Gpr) -> String {
    format!("{register:?}").to_lowercase()
}

fn address(base: Gpr, index: Option<Gpr>, displacement: usize) -> (RegisterOrMemory, String) {
    let index_text = index.map_or(String::new(), |index| format!("+{}", name(index)));
    let displacement_text = if displacement == 0 { String::new() } else { format!("+{displacement}") };
    (RegisterOrMemory::Memory(base, index, displacement), format!("[{}{index_text}{displacement_text}]", name(base)))
}

/// Low and high bases and indices, with each size of displacement.
fn sample_addresses() -> Vec<(RegisterOrMemory, String)> {
    let registers = iproduct!([Gpr::Rax, Gpr::R9], [None, Some(Gpr::Rdi), Some(Gpr::R10)]);
    registers
        .cycle()
        .zip(DISPLACEMENTS)
        .map(|((base, index), displacement)| address(base, index, displacement))
        .collect()
}

fn registers_and_addresses(lanes: usize) -> Vec<(RegisterOrMemory, String)> {
    let registers = sample_vectors(lanes).into_iter().map(|(number, name)| (RegisterOrMemory::Register(number), name));
    registers.chain(sample_addresses()).collect()
}

#[test]
fn every_register_is_encoded_in_each_position() {
    for lanes in [8, 16] {
        let all = vectors(lanes);
        for ((a, a_name), (b, b_name), (c, c_name)) in iproduct!(&all, &all, &all) {
            let want = format!("vaddps {a_name},{b_name},{c_name}");
            check(lanes, &want, |code| code.vector(ADD, *a, *b, RegisterOrMemory::Register(*c)));
        }
    }
}

#[test]
fn every_address_is_encoded_for_vectors_and_for_pointers() {
    let indices = GENERAL.map(Some).into_iter().chain([None]);
    for (base, index, displacement) in iproduct!(GENERAL, indices, DISPLACEMENTS) {
        let (operand, text) = address(base, index, displacement);
        check(8, &format!("vmovups ymm9,{text}"), |code| code.vector(LOAD, 9, 0, operand));
        check(16, &format!("vmovups {text},zmm25"), |code| code.vector(STORE, 25, 0, operand));
        for register in GENERAL {
            check(8, &format!("mov {},{text}", name(register)), |code| code.load(register, operand));
            check(8, &format!("add {text},{}", name(register)), |code| code.add_to(operand, register));
        }
    }
}

#[test]
fn instructions_with_two_sources_decode_to_what_was_meant() {
    let on_both = [
        (AND, "vandps"),
        (OR, "vorps"),
        (XOR, "vxorps"),
        (ADD, "vaddps"),
        (SUB, "vsubps"),
        (MUL, "vmulps"),
        (DIV, "vdivps"),
        (MIN, "vminps"),
        (MAX, "vmaxps"),
        (INT_ADD, "vpaddd"),
        (INT_SUB, "vpsubd"),
        (MUL_ADD[0][0], "vfmadd213ps"),
        (MUL_ADD[0][1], "vfmadd231ps"),
        (MUL_ADD[1][0], "vfnmadd213ps"),
        (MUL_ADD[1][1], "vfnmadd231ps"),
        (SHUFFLE.with(0xB1), "vshufps"),
    ];
    let only_8 = (8, (SHUFFLE_HALVES.with(1), "vperm2f128"));
    let only_16 = (16, (SHUFFLE_QUARTERS.with(0x4E), "vshuff32x4"));
    for (lanes, (instruction, mnemonic)) in iproduct!([8, 16], on_both).chain([only_8, only_16]) {
        let immediate = instruction.immediate.map_or(String::new(), |immediate| format!(",{immediate}"));
        let cases = iproduct!(sample_vectors(lanes), sample_vectors(lanes), registers_and_addresses(lanes));
        for ((a, a_name), (b, b_name), (c, c_name)) in cases {
            let want = format!("{mnemonic} {a_name},{b_name},{c_name}{immediate}");
            check(lanes, &want, |code| code.vector(instruction, a, b, c));
        }
    }
}

#[test]
fn instructions_with_one_source_decode_to_what_was_meant() {
    for (lanes, round) in [(8, "vroundps"), (16, "vrndscaleps")] {
        // A rounding's immediate is its mode, plus 8 so that an inexact result raises no exception.
        let instructions = [
            (LOAD, "vmovups", ""),
            (SQRT, "vsqrtps", ""),
            (INT_TO_FLOAT, "vcvtdq2ps", ""),
            (ROUND, round, ",8"),
            (FLOOR, round, ",9"),
            (CEIL, round, ",10"),
            (TRUNC, round, ",11"),
        ];
        for ((instruction, mnemonic, immediate), (to, to_name), (from, from_name)) in
            iproduct!(instructions, vectors(lanes), registers_and_addresses(lanes))
        {
            let want = format!("{mnemonic} {to_name},{from_name}{immediate}");
            check(lanes, &want, |code| code.vector(instruction, to, 0, from));
        }
        let shifts = [(Shift::Left, "vpslld"), (Shift::RightKeepingSign, "vpsrad")];
        for ((shift, mnemonic), (to, to_name), (from, from_name)) in iproduct!(shifts, vectors(lanes), vectors(lanes)) {
            check(lanes, &format!("{mnemonic} {to_name},{from_name},23"), |code| code.shift(shift, 23, to, from));
        }
    }
}

#[test]
fn stores_and_broadcasts_reach_memory_and_the_constants_before_the_code() {
    for lanes in [8, 16] {
        let constants = [0, 4, START - 4].map(|at| (RegisterOrMemory::Code(at), format!("[{at}]")));
        let addresses: Vec<_> = sample_addresses().into_iter().chain(constants).collect();
        for ((vector, vector_name), (operand, text)) in iproduct!(vectors(lanes), addresses) {
            check(lanes, &format!("vmovups {text},{vector_name}"), |code| code.vector(STORE, vector, 0, operand));
            let want = format!("vbroadcastss {vector_name},{text}");
            check(lanes, &want, |code| code.vector(BROADCAST, vector, 0, operand));
        }
    }
}

#[test]
fn comparisons_give_a_vector_on_8_lanes_and_a_mask_register_on_16() {
    let comparisons = [
        (EQUAL, "vcmpeqps"),
        (NOT_EQUAL, "vcmpneqps"),
        (LESS, "vcmplt_oqps"),
        (LESS_OR_EQUAL, "vcmple_oqps"),
        (INT_EQUAL, "vpcmpeqd"),
    ];
    let masks = (1..8).map(|number| (number, format!("k{number}"))).collect();
    for (lanes, results) in [(8, vectors(8)), (16, masks)] {
        for ((instruction, mnemonic), (to, to_name), (a, a_name), (b, b_name)) in
            iproduct!(comparisons, results, sample_vectors(lanes), sample_vectors(lanes))
        {
            let want = format!("{mnemonic} {to_name},{a_name},{b_name}");
            check(lanes, &want, |code| code.vector(instruction, to, a, RegisterOrMemory::Register(b)));
        }
    }
}

#[test]
fn the_forms_for_other_widths_decode_to_what_was_meant() {
    let (third, constant) = (RegisterOrMemory::Register(3), RegisterOrMemory::Code(8));
    for (lanes, v, mask, round) in [(8, "ymm", "ymm", "vroundpd"), (16, "zmm", "k", "vrndscalepd")] {
        for (instruction, mnemonic) in [(ADD, "vaddpd"), (SUB, "vsubpd"), (MUL, "vmulpd"), (DIV, "vdivpd")] {
            let want = format!("{mnemonic} {v}1,{v}2,{v}3");
            check(lanes, &want, |code| code.vector(instruction.of_doubles(), 1, 2, third));
        }
        check(lanes, &format!("vsqrtpd {v}1,{v}3"), |code| code.vector(SQRT.of_doubles(), 1, 0, third));
        check(lanes, &format!("{round} {v}1,{v}3,9"), |code| code.vector(FLOOR.of_doubles(), 1, 0, third));
        check(lanes, &format!("vcmplt_oqpd {mask}1,{v}2,{v}3"), |code| code.vector(LESS.of_doubles(), 1, 2, third));
        check(lanes, &format!("vbroadcastsd {v}1,[8]"), |code| code.vector(BROADCAST.of_doubles(), 1, 0, constant));
    }
    check(16, "vpbroadcastw zmm1,[8]", |code| code.vector(BROADCAST_WORD, 1, 0, constant));
    let blend = BLEND_BY_MASK.of_doubles();
    check(16, "vblendmpd zmm1{k1},zmm2,zmm3", |code| code.masked(blend, Masking::Merging(1), 1, 2, third));
}

#[test]
fn vectors_serve_as_masks_on_8_lanes() {
    for ((mask, mask_name), (a, a_name)) in iproduct!(vectors(8), sample_vectors(8)) {
        for (operand, text) in sample_addresses() {
            let load = format!("vmaskmovps {a_name},{mask_name},{text}");
            check(8, &load, |code| code.vector(MASKED_LOAD, a, mask, operand));
            let store = format!("vmaskmovps {text},{mask_name},{a_name}");
            check(8, &store, |code| code.vector(MASKED_STORE, a, mask, operand));
        }
        for ((no, no_name), (yes, yes_name)) in iproduct!(sample_vectors(8), sample_vectors(8)) {
            let want = format!("vblendvps {a_name},{no_name},{yes_name},{mask_name}");
            check(8, &want, |code| {
                code.vector(BLEND_BY_VECTOR.with(mask << 4), a, no, RegisterOrMemory::Register(yes))
            });
        }
    }
}

#[test]
fn mask_registers_merge_and_zero_on_16_lanes() {
    for (mask, (a, a_name)) in iproduct!(1..8, vectors(16)) {
        let (merging, zeroing) = (Masking::Merging(mask), Masking::Zeroing(mask));
        let widen = format!("vpmovm2d {a_name},k{mask}");
        check(16, &widen, |code| code.vector(MASK_TO_VECTOR, a, 0, RegisterOrMemory::Register(mask)));
        let narrow = format!("vpmovd2m k{mask},{a_name}");
        check(16, &narrow, |code| code.vector(VECTOR_TO_MASK, mask, 0, RegisterOrMemory::Register(a)));
        for (operand, text) in sample_addresses() {
            let load = format!("vmovups {a_name}{{k{mask}}}{{z}},{text}");
            check(16, &load, |code| code.masked(LOAD, zeroing, a, 0, operand));
            let store = format!("vmovups {text}{{k{mask}}},{a_name}");
            check(16, &store, |code| code.masked(STORE, merging, a, 0, operand));
        }
        for ((no, no_name), (yes, yes_name)) in iproduct!(sample_vectors(16), sample_vectors(16)) {
            let want = format!("vblendmps {a_name}{{k{mask}}},{no_name},{yes_name}");
            check(16, &want, |code| code.masked(BLEND_BY_MASK, merging, a, no, RegisterOrMemory::Register(yes)));
        }
    }
}

#[test]
fn counters_decode_to_what_was_meant() {
    let operations = [(Arithmetic::Add, "add"), (Arithmetic::Sub, "sub"), (Arithmetic::Compare, "cmp")];
    for register in GENERAL {
        let text = name(register);
        check(8, &format!("xor {text},{text}"), |code| code.clear(register));
        for from in GENERAL {
            check(8, &format!("mov {text},{}", name(from)), |code| {
                code.load(register, RegisterOrMemory::General(from))
            });
        }
        for ((operation, mnemonic), number) in iproduct!(operations, DISPLACEMENTS) {
            check(8, &format!("{mnemonic} {text},{number}"), |code| code.arithmetic(operation, register, number));
        }
    }
}

#[test]
fn jumps_reach_their_targets_near_and_far() {
    const JUMP_BYTES: usize = 6;
    const ENTER_BYTES: usize = 4;
    let conditions = [
        (Condition::Below, "jb"),
        (Condition::NotBelow, "jae"),
        (Condition::Equal, "je"),
        (Condition::NotEqual, "jne"),
    ];
    for ((condition, mnemonic), body_len) in iproduct!(conditions, [0, 1, 100]) {
        let end = START + 2 * JUMP_BYTES + body_len * ENTER_BYTES;
        let (body, top) = ("endbr64; ".repeat(body_len), START + JUMP_BYTES);
        check(8, &format!("{mnemonic} {end}; {body}{mnemonic} {top}; vzeroupper; ret"), |code| {
            let top = code.jump_forward(condition);
            (0..body_len).for_each(|_| code.enter());
            code.jump_back(condition, top);
            code.bind_here(top);
            code.leave();
        });
    }
}

#[test]
fn narrow_elements_are_loaded_and_stored_by_a_scaled_index() {
    let moves = [
        (MOVE_BYTES, 1, "vpmovzxbd", "vpmovdb", ""),
        (MOVE_WORDS, 2, "vpmovzxwd", "vpmovdw", ""),
        (MOVE_HALVES, 2, "vcvtph2ps", "vcvtps2ph", ",0"),
        ([LOAD, STORE], 4, "vmovups", "vmovups", ""),
    ];
    for (([load, store], bytes, loading, storing, rounding), (number, vector)) in iproduct!(moves, sample_vectors(16)) {
        let element = RegisterOrMemory::Element(Gpr::Rax, Gpr::R10, bytes, 48);
        let text = if bytes == 1 { "[rax+r10+48]".into() } else { format!("[rax+r10*{bytes}+48]") };
        let want = format!("{loading} {vector}{{k2}}{{z}},{text}; {storing} {text}{{k2}},{vector}{rounding}");
        check(16, &want, |code| {
            code.masked(load, Masking::Zeroing(2), number, 0, element);
            code.masked(store, Masking::Merging(2), number, 0, element);
        });
    }
}
