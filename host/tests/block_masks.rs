//! Block masks, and the dense masks that become one unasked.

#[allow(dead_code, reason = "other tests use the rest")]
mod common;

use common::{assert_accurate, inputs, on_both_devices, random, upload, vector};
use flashcore::unstable::{MaskBuild, MaskSource, block_mask_in, with_sm_count};
use flashcore::{
    Arch, Attention, BlockMask, DType, Device, Error, Gradients, Output, RawTensor, Tensor, bf16,
};
use flashcore_reference::{self as reference, Accuracy, Element, Problem};

on_both_devices! {
    both_passes_are_right_with_every_option,
    empty_tiles_are_never_loaded,
    every_source_gives_the_same_mask,
    a_dense_mask_of_any_layout_is_summarised,
    wild_storage_reaches_no_other_memory,
}

const TILE: usize = 128;
const EMPTY: i32 = -1;
const FULL: i32 = -2;

/// Both families, on so few SMs that each works through several tiles.
fn families(device: &Device) -> [Device; 2] {
    [device.clone(), device.with_arch(Arch::Sm80).unwrap()].map(|device| with_sm_count(&device, 2))
}

fn hash(numbers: [usize; 4]) -> u64 {
    let step = |hash: u64, n| (hash ^ n as u64 ^ (hash >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    numbers.into_iter().fold(7, step) >> 32
}

/// Tiles of all three kinds, which differ by sequence and head. Query 5 sees nothing.
fn mixed(shape: [usize; 4]) -> reference::Tensor {
    reference::Tensor::from_fn(shape, |at @ [entry, head, query, key]| {
        let is_kept = match (entry + 2 * head + query / TILE + 2 * (key / TILE)) % 3 {
            0 => query != 5 && !hash(at).is_multiple_of(3),
            1 => query != 5,
            _ => false,
        };
        f32::from(is_kept)
    })
}

fn bools(device: &Device, mask: &reference::Tensor) -> Tensor {
    let rows = mask.row_indices().flat_map(|index| mask.row(index));
    // Any byte but 0 is true.
    let bytes: Vec<_> = rows
        .zip([1, 2, 128, 255, 1].into_iter().cycle())
        .map(|(&kept, byte)| kept as u8 * byte)
        .collect();
    Tensor::from_bytes(device, DType::Bool, &bytes, &mask.shape()).unwrap()
}

fn both_passes(call: &Attention, dout: &Tensor) -> (Output, Gradients) {
    let output = call.forward().unwrap();
    let gradients = call.backward(&output.out, &output.lse, dout).unwrap();
    (output, gradients)
}

fn bits((output, gradients): &(Output, Gradients)) -> [Vec<u8>; 5] {
    let Gradients { dq, dk, dv, .. } = gradients;
    [&output.out, &output.lse, dq, dk, dv].map(|tensor| tensor.to_bytes().unwrap())
}

/// The gradient of the output is Q.
#[track_caller]
fn assert_both_accurate(problem: &Problem, (output, gradients): &(Output, Gradients)) {
    assert_accurate(problem, output);
    let expected = problem.expect_gradients(&problem.q, &problem.rows().collect::<Vec<_>>(), 1);
    let mut accuracy = Accuracy::default();
    let tensors =
        [(&gradients.dq, &problem.q), (&gradients.dk, &problem.k), (&gradients.dv, &problem.v)];
    for ((name, rows), (gradient, input)) in expected.named().into_iter().zip(tensors) {
        let values = problem.element.decode(&gradient.to_bytes().unwrap());
        let values = reference::Tensor::new(input.shape(), values);
        let actual: Vec<_> = rows.iter().map(|row| values.row(row.index).to_vec()).collect();
        problem.compare_gradient(name, rows, &actual, &mut accuracy);
    }
    assert_eq!(accuracy.mismatches, 0, "{accuracy:?}");
}

fn masked(q: [usize; 4], k: [usize; 4], planes: [usize; 2]) -> Problem {
    let mask = mixed([planes[0], planes[1], q[1], k[1]]);
    Problem { mask: Some(mask), ..random(Element::Bf16, q, k) }
}

fn both_passes_are_right_with_every_option(device: &Device) {
    let by_sequence = masked([2, 140, 1, 16], [2, 270, 1, 16], [2, 1]);
    let grouped = masked([1, 260, 2, 72], [1, 260, 1, 72], [1, 1]);
    let by_head = masked([1, 130, 3, 16], [1, 260, 1, 16], [1, 3]);
    let wide = masked([1, 130, 1, 136], [1, 330, 1, 136], [1, 1]);
    let window = Problem { window_left: Some(150), window_right: Some(9), ..grouped.clone() };
    let capped = Problem { softcap: Some(2.0), window_right: Some(0), ..by_sequence.clone() };
    let mut used = by_sequence.clone();
    used.keys.used = Some(vec![0, 261]);
    for (problem, is_deterministic, splits, sms) in [
        (&by_sequence, false, None, 1),
        (&grouped, false, Some(2), 40),
        (&by_head, true, None, 2),
        (&wide, true, None, 2),
        (&window, true, None, 1),
        (&capped, false, None, 1),
        (&used, false, None, 1),
    ] {
        let mask = BlockMask::from_dense(&bools(device, problem.mask.as_ref().unwrap())).unwrap();
        for device in families(device).map(|device| with_sm_count(&device, sms)) {
            let [q, k, v] = inputs(&device, problem);
            let used = problem.keys.used.as_ref().map(|used| vector(&device, used));
            let call = Attention::new(&q, &k, &v).block_mask(&mask).seqused_k(used.as_ref());
            let call = call.window(problem.window_left, problem.window_right).splits(splits);
            let call = call.softcap(problem.softcap).deterministic(is_deterministic);
            assert_both_accurate(problem, &both_passes(&call, &q));
        }
    }
}

/// A weight of 0 would not hide a NaN.
fn empty_tiles_are_never_loaded(device: &Device) {
    let shape = [1, 3 * TILE, 1, 16];
    let is_kept =
        |[.., query, key]: [usize; 4]| query / TILE != 1 && key / TILE != 1 && key <= query;
    let mask = reference::Tensor::from_fn([1, 1, shape[1], shape[1]], |at| is_kept(at).into());
    let problem = Problem { mask: Some(mask.clone()), ..random(Element::Bf16, shape, shape) };
    let mask = BlockMask::from_dense(&bools(device, &mask)).unwrap();
    for device in families(device) {
        let [q, k, v] = inputs(&device, &problem);
        for tensor in [&k, &v] {
            tensor.narrow(1, TILE, TILE).unwrap().write(&[bf16::NAN; TILE * 16]).unwrap();
        }
        let dout = upload(&device, Element::Bf16, &problem.q);
        dout.narrow(1, TILE, TILE).unwrap().write(&[bf16::NAN; TILE * 16]).unwrap();
        assert_both_accurate(
            &problem,
            &both_passes(&Attention::new(&q, &k, &v).block_mask(&mask), &dout),
        );
    }
}

fn every_source_gives_the_same_mask(device: &Device) {
    let (lengths, [rows, columns]) = ([130, 300], [2, 3]);
    // Numbers that name no partial tile are empty, and partial tile 1 keeps everything.
    let tiles = [0, FULL, 2, i32::MIN, 1, 0];
    let partial = |tile: usize, query, key| tile == 1 || hash([0, 0, query, key]).is_multiple_of(2);
    let dense = reference::Tensor::from_fn([1, 1, lengths[0], lengths[1]], |[.., query, key]| {
        f32::from(match tiles[query / TILE * columns + key / TILE] {
            FULL => true,
            tile @ 0..2 => partial(tile as usize, query % TILE, key % TILE),
            _ => false,
        })
    });
    let as_bools: Vec<_> = (0..2 * TILE * TILE)
        .map(|at| partial(at / TILE / TILE, at / TILE % TILE, at % TILE))
        .collect();
    let word = |bools: &[bool]| bools.iter().rev().fold(0, |word, &bit| word << 1 | i32::from(bit));
    let as_bits: Vec<_> = as_bools.chunks(32).map(word).collect();
    let tiles = Tensor::from_slice(device, &tiles, &[rows, columns]).unwrap();
    let from_tiles =
        |partial: Result<Tensor, _>| BlockMask::from_tiles(lengths, &tiles, &partial.unwrap());
    let masks = [
        BlockMask::from_dense(&bools(device, &dense)),
        from_tiles(Tensor::from_slice(device, &as_bools, &[2, TILE, TILE])),
        from_tiles(Tensor::from_slice(device, &as_bits, &[2, TILE, 4])),
    ];
    let problem =
        Problem { mask: Some(dense), ..random(Element::Bf16, [1, 130, 1, 16], [1, 300, 1, 16]) };
    let [q, k, v] = inputs(device, &problem);
    let results = masks.map(|mask| {
        both_passes(&Attention::new(&q, &k, &v).block_mask(&mask.unwrap()).deterministic(true), &q)
    });
    assert_both_accurate(&problem, &results[0]);
    assert!(results.iter().all(|result| bits(result) == bits(&results[0])));
}

fn a_dense_mask_of_any_layout_is_summarised(device: &Device) {
    let (shape, keys) = ([2, 130, 1, 72], 261);
    let problem = masked(shape, [2, keys, 1, 72], [2, 1]);
    let padding = reference::Tensor::from_fn([2, 1, 1, keys], |[entry, .., key]| {
        f32::from([key >= 140, key < TILE][entry])
    });
    let mask = problem.mask.as_ref().unwrap();
    let by_keys = reference::Tensor::from_fn([2, 1, keys, 130], |[a, b, key, query]| {
        mask.at([a, b, query, key])
    });
    let padded = Problem { mask: Some(padding.clone()), ..problem.clone() };
    let [hopper, ampere] = families(device).map(|device| with_sm_count(&device, 1));
    for (device, problem, mask) in [
        (&hopper, &problem, bools(device, mask)),
        (&ampere, &problem, bools(device, &by_keys).transpose(2, 3).unwrap()),
        (&hopper, &padded, bools(device, &padding)),
    ] {
        let [q, k, v] = inputs(device, problem);
        let call = Attention::new(&q, &k, &v).mask(&mask);
        let results = both_passes(&call, &q);
        let backward = call.plan_backward(device, &results.0.out, &results.0.lse, &q).unwrap();
        assert!(call.plan(device).unwrap().kernel_name().unwrap().ends_with("_listed"));
        assert!(backward.kernel_name().ends_with("_listed"));
        assert_both_accurate(problem, &results);
    }
}

/// The simulator reports any access out of bounds.
fn wild_storage_reaches_no_other_memory(device: &Device) {
    let problem = masked([1, 140, 2, 16], [1, 270, 1, 16], [1, 2]);
    let dense = bools(device, problem.mask.as_ref().unwrap());
    let build = MaskBuild::new(device, MaskSource::Dense(dense.as_raw())).unwrap();
    let wild = [0, 1, 2, 3, EMPTY, FULL, i32::MAX, i32::MIN, 1 << 25, 1];
    for (seed, device) in families(device).iter().enumerate() {
        let word = |at| wild[hash([seed, at, 0, 0]) as usize % wild.len()];
        let storage: Vec<_> = (0..build.storage_words(2)).map(word).collect();
        let mask = block_mask_in(vector(device, &storage), build.shape());
        let [q, k, v] = inputs(device, &problem);
        let (_, gradients) = both_passes(&Attention::new(&q, &k, &v).block_mask(&mask), &q);
        assert_eq!(gradients.dq.to_bytes().unwrap().len(), q.to_bytes().unwrap().len());
    }
}

fn raw(dtype: DType, shape: &[usize]) -> RawTensor {
    RawTensor::contiguous(1 << 40, dtype, shape).unwrap()
}

#[test]
fn a_dense_mask_is_summarised_only_where_that_pays() {
    let device = with_sm_count(&Device::simulator(Arch::Sm90a), 132);
    let is_summarised = |[batch, queries, keys]: [usize; 3], splits: Option<usize>| {
        let [q, k] = [queries, keys].map(|rows| raw(DType::Bf16, &[batch, rows, 16, 128]));
        let mask = raw(DType::Bool, &[batch, 1, queries, keys]);
        let plan = Attention::new(&q, &k, &k).mask(&mask).splits(splits).plan(&device).unwrap();
        assert!(plan.workspace_bytes() < (1 << 22) + batch * queries * keys / 7);
        plan.kernel_name().unwrap().ends_with("_listed")
    };
    assert!(is_summarised([2, 8192, 8192], None));
    assert!(is_summarised([32, 512, 512], None));
    assert!(!is_summarised([1, 512, 512], None));
    assert!(!is_summarised([64, 1, 8192], None));
    assert!(!is_summarised([2, 8192, 8192], Some(1)));
}

#[test]
fn memory_follows_the_partial_tiles() {
    let device = Device::simulator(Arch::Sm90a);
    let (tiles, partial) = (raw(DType::I32, &[1024, 1024]), raw(DType::I32, &[2048, TILE, 4]));
    let source = MaskSource::Tiles { lengths: [131_072; 2], tiles: &tiles, partial: &partial };
    let build = MaskBuild::new(&device, source).unwrap();
    assert!(4 * build.storage_words(build.most_partial()) < 27 << 20);

    let causal =
        reference::Tensor::from_fn([1, 1, 400, 400], |[.., query, key]| f32::from(key <= query));
    let mask =
        BlockMask::from_dense(&bools(&device, &causal).broadcast_to(&[3, 5, 400, 400]).unwrap());
    let mask = mask.unwrap();
    assert_eq!((mask.shape(), mask.bytes() / 4096), ([1, 1, 400, 400], 4));
}

#[test]
fn errors_name_their_cause() {
    let device = Device::simulator(Arch::Sm90a);
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&device, dtype, shape).unwrap();
    let from_tiles = |lengths, tiles: &[usize], partial: &[usize]| {
        BlockMask::from_tiles(lengths, &zeros(DType::I32, tiles), &zeros(DType::Bool, partial))
    };
    let mask = from_tiles([200, 1], &[2, 1, 2, 1], &[0, TILE, TILE]).unwrap();
    let attend = |[batch, keys, dim]: [usize; 3], mask: &BlockMask| {
        let [q, k] = [200, keys].map(|rows| zeros(DType::Bf16, &[batch, rows, 1, dim]));
        Attention::new(&q, &k, &k).block_mask(mask).plan(&device).err()
    };
    let short = block_mask_in(zeros(DType::I32, &[8]), mask.shape());
    assert!(attend([2, 1, 64], &mask).is_none());
    let many_planes = raw(DType::Bool, &[1 << 14, 1 << 13, 2, 2]);
    let errors: [(Option<Error>, _); 10] = [
        (MaskBuild::new(&device, MaskSource::Dense(&many_planes)).err(), "lists of tiles"),
        (BlockMask::from_dense(&zeros(DType::F32, &[4, 4])).err(), "`mask` is f32"),
        (BlockMask::from_dense(&zeros(DType::Bool, &[4])).err(), "`mask` has shape [4]"),
        (from_tiles([200, 129], &[2, 1], &[0, TILE, TILE]).err(), "it must end in [2, 2]"),
        (from_tiles([1, 1], &[1, 1], &[1, 64, 64]).err(), "`partial` has shape [1, 64, 64]"),
        (from_tiles([1, 1 << 23], &[1, 1 << 16], &[0, TILE, TILE]).err(), "at most 4194304"),
        (attend([3, 1, 64], &mask), "`block_mask` has shape [2, 1, 200, 1]"),
        (attend([2, 7, 64], &mask), "[2, 1, 200, 7]; only its batch and heads may be 1"),
        (attend([2, 1, 512], &mask), "`block_mask` needs"),
        (attend([2, 1, 64], &short), "`block_mask` has a storage of shape [8]"),
    ];
    for (error, cause) in errors {
        let error = error.expect(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

/// Documents of whole tiles, as a mask, give what they give as a batch.
#[test]
#[ignore = "needs a GPU"]
fn a_mask_covers_131072_tokens() {
    const DOCUMENT: usize = 32 * TILE;
    let (device, lines) = (Device::gpu(0).unwrap(), 1024);
    let kind = |at: usize| match (at / lines, at % lines) {
        (row, column) if row == column => 0,
        (row, column) if column < row && column / 32 == row / 32 => FULL,
        _ => EMPTY,
    };
    let tiles: Vec<_> = (0..lines * lines).map(kind).collect();
    let tiles = Tensor::from_slice(&device, &tiles, &[lines, lines]).unwrap();
    let diagonal: Vec<_> = (0..TILE * TILE).map(|at| at % TILE <= at / TILE).collect();
    let diagonal = Tensor::from_slice(&device, &diagonal, &[1, TILE, TILE]).unwrap();
    let mask = BlockMask::from_tiles([lines * TILE; 2], &tiles, &diagonal).unwrap();

    let shape = [1, lines * TILE, 1, 64];
    let long = inputs(&device, &random(Element::Bf16, shape, shape));
    let as_batch =
        |x: &Tensor| x.as_strided(0, &[32, DOCUMENT, 1, 64], &[DOCUMENT * 64, 64, 64, 1]).unwrap();
    let ([q, k, v], [bq, bk, bv]) = (&long, long.each_ref().map(as_batch));
    let (output, gradients) = both_passes(&Attention::new(q, k, v).block_mask(&mask), q);
    let (expected, of_batch) = both_passes(&Attention::new(&bq, &bk, &bv).causal(true), &bq);
    for (got, expected) in [
        (output.out, expected.out),
        (gradients.dq, of_batch.dq),
        (gradients.dk, of_batch.dk),
        (gradients.dv, of_batch.dv),
    ] {
        let [got, expected] = [got, expected].map(|tensor| tensor.to_vec::<bf16>().unwrap());
        let is_close = |(a, b): (&bf16, &bf16)| {
            (a.to_f32() - b.to_f32()).abs() <= 0.02 * (1.0 + b.to_f32().abs())
        };
        assert!(got.iter().zip(&expected).all(is_close));
    }
}
