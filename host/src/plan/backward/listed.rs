//! How blocks of keys are shared out under a block mask, whose lists the host cannot see.

use flashcore_kernels::abi::{Backward, Divisor};

use super::cost::{MOST_SLOTS, Sharing};
use crate::Result;
use crate::validate::sweep;

/// With this many waves of whole blocks, taking the longest first evens the SMs out. Shares would
/// forbid that order.
const ENOUGH_WAVES: u32 = 2;

/// What becomes of the `modelled` sharing, if `places` items run at once, and there is room for this
/// many `slots` in all.
pub(super) fn sharing(
    params: &mut Backward,
    modelled: Option<Sharing>,
    places: u32,
    slots: u64,
) -> Result<Option<Sharing>> {
    let (blocks, ratio) = (params.schedule.items, params.problem.head_ratio.get());
    if ratio == 1 || !params.problem.block_mask.varies_by_head() {
        params.heads_per_item = Divisor::new(ratio);
        return Ok(modelled.filter(|_| blocks < ENOUGH_WAVES * places));
    }
    sweep("k", [blocks, ratio, 1, 1])?;
    params.heads_per_item = Divisor::new(1);
    let slots = (slots / u64::from(blocks)).clamp(1, ratio.min(MOST_SLOTS).into()) as u32;
    Ok(Some(Sharing { blocks, most: ratio, steps: 1, slots }))
}
