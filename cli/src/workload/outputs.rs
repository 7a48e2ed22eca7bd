//! The outputs of a workload: on a device, and read back.

use anyhow::{Result, ensure};
use flashcore::{DType, Device, Tensor};
use flashcore_reference::{Actual, Element, Problem};

use super::generate::unused_queries;
use super::layout::{Geometry, Role};
use super::operands::{Operands, dtype};
use super::placed::{POISON, Placed};

/// The output and the LSE, poisoned until a call writes them.
pub struct Outputs {
    pub out: Tensor,
    pub lse: Tensor,
    element: Element,
    placed_out: Placed,
    /// Indexed as the output is, with rows of one value.
    placed_lse: Placed,
}

/// The bytes of the output and of the LSE, both in the order of Q's rows.
#[derive(PartialEq)]
pub struct Results {
    element: Element,
    geometry: Geometry,
    out: Vec<u8>,
    lse: Vec<u8>,
}

impl Outputs {
    pub fn new(device: &Device, operands: &Operands) -> Result<Self> {
        let workload = &operands.workload;
        let [entries, rows, heads, _] = operands.placed("q").shape();
        let out = workload.layout.geometry(Role::Other, [entries, rows, heads, workload.dim_v]);
        let lse = Geometry::ordered([entries, rows, heads, 1], [0, 2, 1, 3]);
        let placed_out = Placed::guarded(device, dtype(workload.element), out)?;
        let placed_lse = Placed::guarded(device, DType::F32, lse)?;
        let first_axis = usize::from(workload.packed_q.is_some());
        Ok(Self {
            out: placed_out.view(&[0, 1, 2, 3][first_axis..])?,
            lse: placed_lse.view(&[0, 2, 1][first_axis..])?,
            element: workload.element,
            placed_out,
            placed_lse,
        })
    }

    pub fn poison(&self) -> Result<()> {
        self.placed_out.poison()?;
        self.placed_lse.poison()
    }

    /// Reads everything back. Fails if anything around the outputs was overwritten.
    pub fn read(&self) -> Result<Results> {
        Ok(Results {
            element: self.element,
            geometry: Geometry::contiguous(self.placed_out.shape()),
            out: self.placed_out.read("out")?,
            lse: self.placed_lse.read("lse")?,
        })
    }

    /// Reads one row back.
    pub fn read_row(&self, index: [usize; 3]) -> Result<Actual> {
        let (out, lse) = (self.placed_out.read_row(index)?, self.placed_lse.read_row(index)?);
        Ok(decode(self.element, (&out, &lse)))
    }
}

impl Results {
    pub fn row(&self, index: [usize; 3]) -> Actual {
        decode(self.element, self.row_bytes(index))
    }

    /// The bytes of one row of the output, and of its LSE.
    pub fn row_bytes(&self, index: [usize; 3]) -> (&[u8], &[u8]) {
        let (start, columns) = (self.geometry.row_start(index), self.geometry.shape[3]);
        (&self.out[2 * start..][..2 * columns], &self.lse[4 * (start / columns)..][..4])
    }

    /// Fails unless every row of `problem` was written, and, unless `nan_is_due`, is finite.
    pub fn check_complete(&self, problem: &Problem, nan_is_due: bool) -> Result<()> {
        for row in problem.rows() {
            let (out, lse) = self.row_bytes(problem.query_index(row));
            ensure!(lse != [POISON; 4], "lse at {row} was not written");
            let actual = decode(self.element, (out, lse));
            for (column, value) in actual.out.iter().enumerate().filter(|(_, x)| !x.is_finite()) {
                let was_written = out[2 * column..][..2] != [POISON; 2];
                ensure!(was_written, "out at {row}, column {column} was not written");
                ensure!(nan_is_due, "out at {row}, column {column} is {value}");
            }
            ensure!(nan_is_due || actual.lse < f32::INFINITY, "lse at {row} is {}", actual.lse);
        }
        Ok(())
    }

    /// Fails if a row that belongs to no sequence was written.
    pub fn check_unused_rows(&self, problem: &Problem) -> Result<()> {
        for index in unused_queries(problem) {
            let (out, lse) = self.row_bytes(index);
            let is_untouched = out.iter().chain(lse).all(|&byte| byte == POISON);
            ensure!(is_untouched, "row {index:?} is in no sequence, but was written");
        }
        Ok(())
    }
}

fn decode(element: Element, (out, lse): (&[u8], &[u8])) -> Actual {
    let lse = f32::from_le_bytes(lse.try_into().expect("an LSE has four bytes"));
    Actual { out: element.decode(out), lse }
}
