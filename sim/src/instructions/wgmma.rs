//! `wgmma`: four warps multiply 64 rows of A by one B in shared memory.
//!
//! The four issue each product together, as on a GPU. So once one of them has waited for it,
//! none of them reads its operands any more, and one thread may release a buffer for all.

use super::mma::{self, Columns, DEPTH, ROWS, Rows};
use super::{action, effect, fp8_product, no_effect, unsupported};
use crate::Swizzle;
use crate::decode::{Convergence, Decoded, Decoder};
use crate::fault::{Checked, violation};
use crate::float16::Format;
use crate::lanes::{ALL_LANES, array_of, vectorized};
use crate::machine::{
    Access, CHUNK_BYTES, Flow, Gate, Predicate, Register, Role, SharedMemory, Step,
    WARPS_PER_GROUP, Wait,
};

/// The product that a warpgroup is issuing.
#[derive(Default)]
pub struct Warpgroup {
    pub gate: Gate,
    /// The line and the descriptor of B, as the first warp to arrive had them.
    issued: (u32, u64),
    /// B, which that warp read for all.
    columns: Vec<Columns>,
}

/// A matrix in shared memory: 8 x 8 blocks whose rows of 16 bytes run along k, or across it if transposed.
#[derive(Clone, Copy)]
struct Matrix {
    start: u32,
    leading_bytes: u32,
    stride_bytes: u32,
    swizzle: Swizzle,
    transposed: bool,
    format: Format,
}

impl Matrix {
    fn new(descriptor: u64, transposed: bool, format: Format) -> Checked<Self> {
        if descriptor >> 49 & 7 != 0 {
            violation!(
                InvalidOperand,
                "the simulator does not model the base offset of descriptor {descriptor:#x}"
            );
        }
        let [start, leading_bytes, stride_bytes] =
            [0, 16, 32].map(|at| ((descriptor >> at) as u32 & 0x3fff) << 4);
        let swizzle = [Swizzle::None, Swizzle::Bytes128, Swizzle::Bytes64, Swizzle::Bytes32]
            [(descriptor >> 62) as usize];
        Ok(Self { start, leading_bytes, stride_bytes, swizzle, transposed, format })
    }

    /// The unswizzled address of a block, by its place along m or n, and along k.
    fn block_address(self, across: u32, along: u32) -> u32 {
        let Self { start, leading_bytes, stride_bytes, .. } = self;
        let per_span = self.swizzle.span_bytes() / CHUNK_BYTES;
        start
            + match (self.swizzle, self.transposed) {
                (Swizzle::None, _) => across * stride_bytes + along * leading_bytes,
                (_, false) => across * stride_bytes + along * CHUNK_BYTES,
                (_, true) => {
                    across / per_span * leading_bytes
                        + across % per_span * CHUNK_BYTES
                        + along * stride_bytes
                }
            }
    }

    /// Eight rows of A or columns of B.
    fn read(self, shared: &mut SharedMemory, across: usize, access: &Access) -> Checked<Columns> {
        let (mut blocks, mut undefined) = ([[[0; 8]; 8]; DEPTH / 8], 0);
        for (along, block) in blocks.iter_mut().enumerate() {
            let start = self.block_address(across as u32, along as u32);
            for (row, elements) in block.iter_mut().enumerate() {
                let address = self.swizzle.apply(start + row as u32 * self.swizzle.span_bytes());
                let value = shared.read(address, CHUNK_BYTES, access)?;
                *elements = value.halves();
                if value.undefined != 0 {
                    for at in (0..8).filter(|at| value.undefined >> (2 * at) & 3 != 0) {
                        undefined |= 1 << if self.transposed { at } else { row };
                    }
                }
            }
        }
        Ok(Columns { values: self.widen(&blocks), undefined })
    }

    fn widen(self, blocks: &[[[u16; 8]; 8]; DEPTH / 8]) -> [[f32; DEPTH]; 8] {
        vectorized(
            #[inline(always)]
            || {
                let elements: [[u16; DEPTH]; 8] = if self.transposed {
                    array_of(|across| array_of(|k| blocks[k / 8][k % 8][across]))
                } else {
                    array_of(|across| array_of(|k| blocks[k / 8][across][k % 8]))
                };
                let mut values = [[0.0; DEPTH]; 8];
                for (value, &bits) in
                    values.as_flattened_mut().iter_mut().zip(elements.as_flattened())
                {
                    *value = self.format.widen(bits.into());
                }
                values
            },
        )
    }
}

enum OperandA {
    Fragment(Vec<Register>),
    Descriptor(Register),
}

struct Product {
    format: Format,
    is_fp8: bool,
    accumulators: Vec<Register>,
    a: OperandA,
    b: Register,
    accumulates: Predicate,
    negates: bool,
    a_transposed: bool,
    b_transposed: bool,
}

pub fn multiply(d: &mut Decoder) -> Decoded {
    d.ignore(&["mma_async", "sync", "aligned"]);
    d.convergence = Convergence::Whole;
    let is_fp8 = d.has("e4m3");
    let depth = if is_fp8 { "k32" } else { "k16" };
    let width =
        d.modifier(|shape| shape.strip_prefix("m64n")?.strip_suffix(depth)?.parse::<usize>().ok());
    let Some(width) = width.filter(|width| (8..=256).contains(width) && width.is_multiple_of(8))
    else {
        return unsupported();
    };
    let format = if is_fp8 { fp8_format(d)? } else { mma::operand_format(d)? };
    let accumulators = d.destination_vector(width / 2)?;
    // One product may follow another on the same accumulators without a wait.
    d.skip_in_flight_check();
    let a = if d.is_vector(0) {
        OperandA::Fragment(d.source_vector(4)?)
    } else {
        OperandA::Descriptor(d.source()?)
    };
    let (b, accumulates, negates) = (d.source()?, d.predicate()?, d.immediate()? != d.immediate()?);
    if is_fp8 && negates {
        return unsupported();
    }
    // Operands of 8 bits cannot be transposed.
    let a_transposed = !is_fp8 && matches!(a, OperandA::Descriptor(_)) && d.immediate()? != 0;
    let b_transposed = !is_fp8 && d.immediate()? != 0;
    let product = Product {
        format,
        is_fp8,
        accumulators,
        a,
        b,
        accumulates,
        negates,
        a_transposed,
        b_transposed,
    };
    action(move |step| product.issue(step))
}

/// Takes the types `.f32.e4m3.e4m3`.
fn fp8_format(d: &mut Decoder) -> Decoded<Format> {
    for modifier in ["f32", "e4m3", "e4m3"] {
        d.require(&[modifier])?;
    }
    Ok(fp8_product::PAIRS)
}

impl Product {
    fn issue(&self, step: &mut Step) -> Checked<Flow> {
        let stamp = step.warp.wgmmas.issue(step.line);
        self.read_b(step)?;
        let mut a = self.read_a(step)?;
        if self.negates {
            a.values.as_flattened_mut().iter_mut().for_each(|value| *value = -*value);
        }
        step.check_defined(step.warp.registers.undefined(self.accumulates.slot), "scale-d")?;
        let addends = match step.warp.registers.holds(self.accumulates) {
            0 => None,
            ALL_LANES => Some(&self.accumulators[..]),
            lanes => violation!(Divergence, "scale-d holds only in lanes {lanes:#010x}"),
        };
        mma::count_flops(step, (2 * self.accumulators.len()) << u8::from(self.is_fp8));
        let Warpgroup { gate, columns, .. } = &mut step.block.warpgroups[step.warp.group()];
        let registers = &mut step.warp.registers;
        if self.is_fp8 {
            fp8_product::multiply_add(
                registers,
                &a,
                columns,
                addends.is_some(),
                &self.accumulators,
            );
        } else {
            mma::multiply_add(registers, &a, columns, addends, &self.accumulators);
        }
        self.accumulators
            .iter()
            .for_each(|it| registers.holders[it.low] = (stamp, Role::Accumulator));
        if let OperandA::Fragment(fragment) = &self.a {
            fragment.iter().for_each(|it| registers.holders[it.low] = (stamp, Role::Operand));
        }
        let openings = gate.openings;
        gate.arrived |= 1 << step.warp.index;
        gate.open_at(WARPS_PER_GROUP as u32);
        step.block.events += 1;
        Ok(Flow::Yield(Wait::Warpgroup { openings }))
    }

    fn read_a(&self, step: &mut Step) -> Checked<Rows> {
        let descriptor = match &self.a {
            OperandA::Fragment(fragment) => {
                return Ok(Rows::from_fragment(&step.warp.registers, fragment, self.format));
            }
            OperandA::Descriptor(descriptor) => step.uniform(*descriptor, "the descriptor of A")?,
        };
        let matrix = Matrix::new(descriptor, self.a_transposed, self.format)?;
        let access = Access { stamp: step.warp.wgmmas.latest, clock: &step.warp.clock };
        let top = step.warp.index % WARPS_PER_GROUP * ROWS / 8;
        let shared = &mut step.block.shared;
        let halves = [matrix.read(shared, top, &access)?, matrix.read(shared, top + 1, &access)?];
        Ok(Rows {
            values: array_of(|k| array_of(|row| halves[row / 8].values[row % 8][k])),
            undefined: u16::from_le_bytes([halves[0].undefined, halves[1].undefined]),
        })
    }

    /// Reads B for the warpgroup if this warp is the first to arrive. Later ones must agree with it.
    fn read_b(&self, step: &mut Step) -> Checked {
        let (line, descriptor) = (step.line, step.uniform(self.b, "the descriptor of B")?);
        let (group, blocks) =
            (&mut step.block.warpgroups[step.warp.group()], self.accumulators.len() / 4);
        if group.gate.arrived != 0 {
            if group.issued != (line, descriptor) || group.columns.len() != blocks {
                let (line, theirs) = group.issued;
                violation!(
                    Divergence,
                    "B is {descriptor:#x} here, but another warp of the warpgroup has {theirs:#x} on line {line}"
                );
            }
            return Ok(());
        }
        let matrix = Matrix::new(descriptor, self.b_transposed, self.format)?;
        let access = Access { stamp: step.warp.wgmmas.latest, clock: &step.warp.clock };
        group.issued = (line, descriptor);
        group.columns.clear();
        for across in 0..blocks {
            group.columns.push(matrix.read(&mut step.block.shared, across, &access)?);
        }
        Ok(())
    }
}

/// `wgmma.fence`, `commit_group` and `wait_group`.
pub fn synchronize(d: &mut Decoder) -> Decoded {
    d.ignore(&["sync", "aligned"]);
    d.convergence = Convergence::Whole;
    match d.require(&["fence", "commit_group", "wait_group"])? {
        "fence" => no_effect(),
        "commit_group" => effect(|step| {
            step.warp.wgmmas.commit();
            Ok(())
        }),
        _ => {
            let pending = d.immediate()? as usize;
            effect(move |step| {
                step.warp.wgmmas.wait(pending, &mut step.warp.clock);
                Ok(())
            })
        }
    }
}
