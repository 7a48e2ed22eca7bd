use std::sync::LazyLock;

use super::*;
use crate::catalog::Catalog;
use crate::{Arch, Attention, DType, RawTensor, validate};

const H100: Machine = Machine { arch: Arch::Sm90a, sm_count: 132 };
const A100: Machine = Machine { arch: Arch::Sm80, sm_count: 108 };

static KERNELS: LazyLock<Kernels> = LazyLock::new(|| Kernels::default().with(Catalog::shipped()));

/// Causal self-attention over `batch` sequences of `seq` tokens.
#[derive(Clone, Copy, Debug)]
struct Shape {
    batch: usize,
    seq: usize,
    heads: [usize; 2],
    dim: usize,
    is_packed: bool,
    sm_margin: usize,
}

fn dense(batch: usize, seq: usize, heads: [usize; 2], dim: usize) -> Shape {
    Shape { batch, seq, heads, dim, is_packed: false, sm_margin: 0 }
}

impl Shape {
    fn plan(self, machine: Machine) -> Result<BackwardPlan<'static>> {
        let Self { batch, seq, heads: [heads, kv_heads], dim, is_packed, sm_margin } = self;
        let raw = |dtype, shape: &[usize]| RawTensor::contiguous(1 << 40, dtype, shape).unwrap();
        let rows = |heads| match is_packed {
            true => raw(DType::Bf16, &[batch * seq, heads, dim]),
            false => raw(DType::Bf16, &[batch, seq, heads, dim]),
        };
        let lse = if is_packed { &[heads, batch * seq][..] } else { &[batch, heads, seq] };
        let (q, k, lse) = (rows(heads), rows(kv_heads), raw(DType::F32, lse));
        let starts = is_packed.then(|| raw(DType::I32, &[batch + 1]));
        let call = Attention::new(&q, &k, &k).causal(true).deterministic(true).sm_margin(sm_margin);
        let call = call.cu_seqlens_q(starts.as_ref()).cu_seqlens_k(starts.as_ref());
        let call = call.max_seqlen_q(seq).max_seqlen_k(seq);
        BackwardPlan::new(validate::backward(&call, [&q, &lse, &q])?, machine, &KERNELS, None)
    }

    fn launches(self, machine: Machine) -> ArrayVec<Launch<'static>, 8> {
        self.plan(machine).unwrap().launches(Default::default(), 1 << 41)
    }

    fn workspace_per_input(self, machine: Machine) -> f64 {
        let inputs = 2 * self.batch * self.seq * (self.heads[0] + 2 * self.heads[1]) * self.dim;
        self.plan(machine).unwrap().workspace_bytes() as f64 / inputs as f64
    }
}

#[test]
fn few_kv_heads_still_give_most_sms_work() {
    for machine in [H100, A100] {
        for shape in [dense(1, 2048, [32, 1], 128), dense(1, 2048, [14, 2], 64)] {
            let params = shape.plan(machine).unwrap().choice.params;
            assert!(params.schedule.items >= machine.sm_count, "{shape:?} on {machine:?}");
        }
    }
}

#[test]
fn many_blocks_of_keys_are_left_whole() {
    let params = dense(16, 1024, [16, 16], 128).plan(H100).unwrap().choice.params;
    assert_eq!((params.schedule.items, params.shares.slot_count), (2048, 0));
}

#[test]
fn sums_are_cleared_only_for_long_sequences() {
    for (shape, is_stored) in [
        (dense(16, 1024, [16, 16], 128), true),
        (dense(1, 16384, [16, 16], 128), false),
        (dense(1, 2048, [32, 1], 128), true),
    ] {
        let BackwardPlan { mut request, choice, .. } = shape.plan(H100).unwrap();
        assert_eq!(choice.params.strips.first_stores, 1, "{} waits anyway", choice.kernel.name);
        request.deterministic = false;
        let strips = BackwardPlan::new(request, H100, &KERNELS, None).unwrap().choice.params.strips;
        assert_eq!(strips.first_stores != 0, is_stored, "{shape:?}");
    }
}

#[test]
fn each_kind_of_shape_gets_its_family() {
    for (shape, family) in [
        (dense(4, 4096, [32, 32], 64), "hopper_backward_bf16_d64"),
        (dense(1, 512, [8, 8], 64), "hopper_backward_bf16_d64"),
        (dense(2, 8192, [32, 8], 128), "hopper_backward_bf16_d128"),
        (dense(1, 1024, [32, 1], 128), "hopper_backward_bf16_d128"),
        (dense(48, 100, [16, 4], 128), "hopper_backward_bf16_d128"),
        (dense(2, 4096, [16, 16], 192), "two_pass_backward_bf16_d192_"),
        (dense(4, 2048, [8, 1], 256), "two_pass_backward_bf16_d256"),
        (dense(2, 4096, [8, 1], 264), "wide_backward_bf16_d512"),
        (dense(4096, 16, [8, 8], 32), "ampere_backward_bf16_d64_16x16"),
        (dense(1024, 64, [8, 8], 64), "ampere_backward_bf16_d64_64x64"),
    ] {
        let name = &shape.plan(H100).unwrap().main().name;
        assert!(name.starts_with(family), "{shape:?} runs on {name}");
    }
}

#[test]
fn few_queries_on_many_keys_get_no_pass_of_their_own() {
    let raw = |dtype, shape: &[usize]| RawTensor::contiguous(1 << 40, dtype, shape).unwrap();
    let (q, k) = (raw(DType::Bf16, &[1, 128, 8, 256]), raw(DType::Bf16, &[1, 65536, 8, 256]));
    let lse = raw(DType::F32, &[1, 8, 128]);
    let request = validate::backward(&Attention::new(&q, &k, &k), [&q, &lse, &q]).unwrap();
    let plan = BackwardPlan::new(request, H100, &KERNELS, None).unwrap();
    assert_eq!(plan.choice.params.query_schedule.items, 0, "{}", plan.main().name);
}

#[test]
fn a_kernel_that_writes_dq_itself_needs_no_last_launch() {
    assert_eq!(dense(4096, 16, [8, 8], 64).launches(H100).len(), 2);
    assert_eq!(dense(16, 1024, [8, 8], 256).launches(H100).len(), 2);
    assert_eq!(dense(16, 1024, [8, 8], 128).launches(H100).len(), 3);
}

#[test]
fn wide_heads_need_a_workspace_that_is_linear_in_the_length() {
    for seq in [65, 2048, 9216, 1 << 17] {
        for heads in [[1, 1], [32, 4]] {
            let shape = dense(2, seq, heads, 512);
            assert!(shape.workspace_per_input(H100) <= 3.0, "{shape:?}");
        }
    }
}

#[test]
fn the_workspace_is_at_most_three_times_the_inputs() {
    for machine in [H100, A100] {
        for dim in [32, 64, 80, 128] {
            for seq in [2, 8, 33, 64, 65, 130, 300, 2048] {
                for (batch, heads) in [(1, [8, 8]), (1, [32, 1]), (300, [8, 8]), (300, [32, 4])] {
                    let shape = dense(batch, seq, heads, dim);
                    assert!(shape.workspace_per_input(machine) <= 3.0, "{shape:?} on {machine:?}");
                }
            }
            // Each packed sequence is padded to a tile, which few KV heads leave less room for.
            for (seq, heads) in [(8, [8, 8]), (36, [8, 8]), (36, [32, 4]), (200, [32, 1])] {
                let shape = Shape { is_packed: true, ..dense(100_000, seq, heads, dim) };
                assert!(shape.workspace_per_input(machine) <= 3.0, "{shape:?} on {machine:?}");
            }
        }
    }
}

#[test]
fn the_gradient_of_a_bias_fills_the_card_with_a_small_workspace() {
    let raw = |dtype, shape: &[usize]| RawTensor::contiguous(1 << 40, dtype, shape).unwrap();
    for (batch, seq, shape) in [
        (24, 512, [1, 12, 512, 512]),
        (4096, 49, [1, 12, 49, 49]),
        (1, 32_768, [1, 12, 1, 1]),
        (2, 32_768, [2, 1, 1, 32_768]),
    ] {
        let (q, lse) =
            (raw(DType::Bf16, &[batch, seq, 12, 64]), raw(DType::F32, &[batch, 12, seq]));
        let bias = raw(DType::Bf16, &shape);
        let call = Attention::new(&q, &q, &q).bias(&bias).bias_gradient(true);
        let request = validate::backward(&call, [&q, &lse, &q]).unwrap();
        let plan = BackwardPlan::new(request, H100, &KERNELS, None).unwrap();
        assert!(plan.bias.as_ref().unwrap().workspace_bytes() <= 16 << 20, "{shape:?}");
        let launches = plan.launches(Default::default(), 1 << 41);
        let own = launches.iter().find(|launch| launch.kernel.name == "bias_gradient_bf16");
        assert!(own.unwrap().blocks >= 2 * H100.sm_count, "{shape:?}");
    }
}

#[test]
fn a_margin_keeps_the_main_kernel_off_that_many_sms() {
    for shape in [dense(4, 4096, [16, 16], 128), dense(4096, 16, [8, 8], 64)] {
        let shape = Shape { sm_margin: 12, ..shape };
        assert_eq!(shape.launches(H100)[1].blocks, 120);
        let refusal = shape.plan(A100).err().unwrap().to_string();
        assert!(refusal.contains("`sm_margin`"), "{refusal}");
    }
}
