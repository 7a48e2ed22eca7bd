//! The steps of a serving engine: requests of any lengths over a paged cache.

mod common;

use std::mem::offset_of;

use common::{assert_accurate, bytes, inputs, on_both_devices, random, upload, vector};
use flashcore::unstable::{unwritten, with_sm_count};
use flashcore::{
    Arch, Attention, CacheWrite, DType, Device, RotaryLayout, Tensor, Workspace, bf16,
};
use flashcore_kernels::abi::{Share, Shares};
use flashcore_reference::{self as reference, Element, Problem};

on_both_devices! {
    options_combine_on_any_pages_and_heads,
    one_plan_splits_whichever_request_is_long,
    decodes_are_right_wherever_their_runs_are_cut,
    thousands_of_requests_may_be_mostly_empty,
    wild_numbers_touch_no_other_request,
    fixed_splits_give_a_packed_request_the_same_bits_in_any_step,
    a_packed_append_equals_one_for_each_request,
    a_cache_write_skips_slots_that_do_not_exist,
    unused_queries_get_no_gradient_and_give_none,
}

/// Both families, on few SMs, so that a small step has many waves.
fn families(device: &Device) -> [Device; 2] {
    [device.clone(), device.with_arch(Arch::Sm80).unwrap()].map(|device| with_sm_count(&device, 4))
}

/// Requests of `(queries, keys)` on scattered pages. What no request holds is NaN.
struct Step {
    problem: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    used: Tensor,
    table: Tensor,
}

impl Step {
    /// The table has room for `room` keys, and repeats no page.
    fn new(
        device: &Device,
        requests: &[(usize, usize)],
        [heads, kv_heads, dim]: [usize; 3],
        page: usize,
        room: usize,
    ) -> Self {
        let pages: usize = requests.iter().map(|(_, keys)| keys.div_ceil(page)).sum::<usize>() + 1;
        let total = requests.iter().map(|(queries, _)| queries).sum();
        let mut problem =
            random(Element::Bf16, [1, total, heads, dim], [pages, page, kv_heads, dim]);
        let mut free = (1..pages).step_by(2).chain((2..pages).step_by(2).rev());
        let (mut starts, mut table, mut held) = (vec![0], Vec::new(), vec![0; pages]);
        for &(queries, keys) in requests {
            starts.push(starts[table.len()] + queries as i32);
            let mut row = vec![0; room.div_ceil(page)];
            for (nth, entry) in row.iter_mut().enumerate().take(keys.div_ceil(page)) {
                let number = free.next().unwrap();
                (*entry, held[number]) = (number as i32, (keys - nth * page).min(page));
            }
            table.push(row);
        }
        let side_by_side = reference::Tensor::from_fn(
            [pages, kv_heads, page, 2 * dim],
            |[number, head, row, column]| {
                let from = if column < dim { &problem.k } else { &problem.v };
                if row < held[number] {
                    from.at([number, row, head, column % dim])
                } else {
                    f32::NAN
                }
            },
        );
        let cache = upload(device, Element::Bf16, &side_by_side).transpose(1, 2).unwrap();
        let used: Vec<_> = requests.iter().map(|&(_, keys)| keys as i32).collect();
        (problem.queries.starts, problem.keys.used) = (Some(starts.clone()), Some(used.clone()));
        (problem.page_table, problem.window_right) = (Some(table.clone()), Some(0));
        Self {
            q: packed(&upload(device, Element::Bf16, &problem.q)),
            k: cache.narrow(3, 0, dim).unwrap(),
            v: cache.narrow(3, dim, dim).unwrap(),
            starts: vector(device, &starts),
            used: vector(device, &used),
            table: Tensor::from_slice(device, &table.concat(), &[table.len(), table[0].len()])
                .unwrap(),
            problem,
        }
    }

    fn call(&self) -> Attention<'_> {
        let call = Attention::new(&self.q, &self.k, &self.v).causal(true);
        call.cu_seqlens_q(&self.starts).seqused_k(&self.used).block_table(&self.table)
    }
}

fn packed(rows: &Tensor) -> Tensor {
    rows.as_strided(0, &rows.shape()[1..], &rows.strides()[1..]).unwrap()
}

/// A seeded choice below `count`.
fn draw(state: &mut u64, count: usize) -> usize {
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
    (*state >> 33) as usize % count
}

fn options_combine_on_any_pages_and_heads(device: &Device) {
    const TREE: usize = 5;
    for seed in 0..24 {
        let device = &families(device)[seed % 2];
        let mut state = seed as u64;
        let mut draw = |count| draw(&mut state, count);
        let page = [1, 3, 16, 24, 48, 7][seed / 2 % 6];
        let shape = [[2, 2, 64], [7, 1, 40], [67, 1, 8], [4, 2, 128], [526, 2, 8]][draw(5)];
        let mut requests = vec![(1, 300 + draw(900)), (0, 5), (2, 0), (TREE, draw(200))];
        requests.insert(draw(4), (1 + draw(200 / shape[0] + 1), draw(500)));
        let mut step = Step::new(device, &requests, shape, page, 1 << 15);

        let [causal, is_chunked, is_tree, is_cut, has_sinks] = [(); 5].map(|()| draw(2) == 1);
        let chunk = is_chunked.then(|| [1, 50, 128, 20_000][draw(4)]);
        let used_queries: Vec<_> =
            requests.iter().map(|&(queries, _)| (queries - draw(2).min(queries)) as i32).collect();
        let tree: Vec<_> = (0..requests.len() * TREE * TREE).map(|_| draw(2) == 1).collect();
        let sinks: Vec<_> = (0..shape[0]).map(|head| head as f32 % 3.0).collect();

        // The reference gets both chunks and the tree as one plain mask.
        let problem = &mut step.problem;
        (problem.window_right, problem.sinks) =
            (causal.then_some(0), has_sinks.then(|| sinks.clone()));
        problem.queries.used = is_cut.then(|| used_queries.clone());
        let shift: Vec<_> = (0..requests.len())
            .map(|at| problem.seq_k(at) as isize - problem.seq_q(at) as isize)
            .collect();
        problem.mask = Some(reference::Tensor::from_fn(
            [requests.len(), 1, 101, 1200],
            |[at, _, query, key]| {
                let (position, key) = (query as isize + shift[at], key as isize);
                let in_chunk = chunk
                    .is_none_or(|size| position.div_euclid(size as isize) == key / size as isize);
                let other = (key - shift[at]) as usize;
                let in_tree = !is_tree
                    || query.max(other) >= TREE
                    || tree[(at * TREE + query) * TREE + other];
                f32::from(in_chunk && in_tree)
            },
        ));

        let (used_queries, sinks) = (vector(device, &used_queries), vector(device, &sinks));
        let tree: Vec<_> = tree.into_iter().map(u8::from).collect();
        let tree =
            Tensor::from_bytes(device, DType::Bool, &tree, &[requests.len(), TREE, TREE]).unwrap();
        let call =
            step.call().causal(causal).attention_chunk(chunk).tree_mask(is_tree.then_some(&tree));
        let call =
            call.seqused_q(is_cut.then_some(&used_queries)).sinks(has_sinks.then_some(&sinks));
        let call = call.splits((draw(4) == 0).then_some(3)).sm_margin(draw(2) * (1 - seed % 2));
        println!("seed {seed}: {:?}", call.plan(device));
        assert_accurate(&step.problem, &call.forward().unwrap());
    }
}

fn one_plan_splits_whichever_request_is_long(device: &Device) {
    for device in &families(device) {
        let mut step = Step::new(device, &[(1, 3000); 3], [2, 1, 8], 16, 1 << 15);
        // The kernels for a softcap take no runs, so the requests get shares.
        step.problem.softcap = Some(30.0);
        let output = step.call().softcap(30.0).forward().unwrap();
        let plan = step.call().softcap(30.0).plan(device).unwrap();
        let size = plan.workspace_bytes();
        let memory = unwritten(device, DType::I32, &[size / 4]).unwrap();
        for (long, lengths) in [(2, [90, 140, 3000]), (0, [3000, 0, 180])] {
            step.used.write(&lengths).unwrap();
            step.problem.keys.used = Some(lengths.to_vec());
            let workspace = Workspace::new(memory.as_raw().address(), size);
            let (out, lse) = (output.out.as_raw(), Some(output.lse.as_raw()));
            // SAFETY: all the tensors outlive the download below.
            unsafe { plan.launch(out, lse, workspace, std::ptr::null_mut()) }.unwrap();
            assert_accurate(&step.problem, &output);

            // The workspace ends with the shares.
            let words = memory.to_vec::<i32>().unwrap();
            let shares = words.rchunks(size_of::<Share>() / 4).take(3).rev();
            let fields = |share: &[i32]| {
                (share[offset_of!(Share, sequence) / 4], share[offset_of!(Share, splits) / 4])
            };
            let (order, splits): (Vec<_>, Vec<_>) = shares.map(fields).unzip();
            assert!(
                order[0] == long && splits[0] >= 4 && splits[1..] == [1, 1],
                "{order:?} {splits:?}"
            );
        }
    }
}

fn decodes_are_right_wherever_their_runs_are_cut(device: &Device) {
    for seed in 0..12 {
        let mut state = seed as u64;
        let mut draw = |count| draw(&mut state, count);
        // One round of sequences, and then two.
        let (batch, sms) = [(1, 6), (3, 12), (9, 4), (40, 40)][seed % 4];
        let shape = [[2, 1, 8], [6, 2, 72], [67, 1, 8]][seed % 3];
        let mut requests: Vec<_> = (0..batch)
            .map(|_| (draw(4).min(1), [0, 1, 128, draw(2400 / batch)][draw(4)]))
            .collect();
        // More queries than the hint allows, in one tile or in several.
        requests[draw(batch)] = ([2, 70 / shape[0] + 2][draw(2)], 400);
        requests[draw(batch)] = (1, 500 + draw(900));
        let device = &with_sm_count(device, sms);
        let mut step = Step::new(device, &requests, shape, [16, 1][seed / 6], 1 << 15);
        let sinks: Vec<_> = (0..shape[0]).map(|head| head as f32 % 3.0).collect();
        let (left, sinks_on_device) = ((draw(3) == 0).then_some(700), vector(device, &sinks));
        (step.problem.window_left, step.problem.sinks) = (left, Some(sinks));
        let call = step.call().max_seqlen_q(1).window(left, 0).sinks(&sinks_on_device);
        println!("seed {seed}: {:?}", call.plan(device));
        assert_accurate(&step.problem, &call.forward().unwrap());
    }
}

fn thousands_of_requests_may_be_mostly_empty(device: &Device) {
    let request = |at: usize| match at % 197 {
        _ if at == 3000 => (1, 2000),
        0 => (1, at / 16),
        1 => (40, 60),
        _ => (0, at % 2),
    };
    let requests: Vec<_> = (0..4096).map(request).collect();
    for device in &families(device) {
        let step = Step::new(device, &requests, [2, 1, 8], 64, 1 << 14);
        assert!(step.call().plan(device).unwrap().workspace_bytes() as u64 > Shares::bytes(4096));
        assert_accurate(&step.problem, &step.call().forward().unwrap());
    }
}

fn wild_numbers_touch_no_other_request(device: &Device) {
    for (device, page) in families(device).iter().flat_map(|device| [(device, 1), (device, 16)]) {
        let step = Step::new(
            device,
            &[(3, 700), (1, 20), (1, 20), (70, 20), (1, 9)],
            [2, 1, 8],
            page,
            1 << 13,
        );
        let first = |call: Attention| {
            call.forward().unwrap().out.narrow(0, 0, 3).unwrap().to_vec::<bf16>().unwrap()
        };
        let before = first(step.call().max_seqlen_q(1));
        let mut table = step.table.to_vec::<i32>().unwrap();
        let width = table.len() / 5;
        (table[width], table[2 * width], table[3 * width + 1]) = (i32::MAX, -1, i32::MIN);
        step.table.write(&table).unwrap();
        step.used.write(&[700, i32::MAX, 20, 900, -7]).unwrap();
        step.starts.write(&[0, 3, i32::MAX, 4, 76, -1]).unwrap();
        for (after, before) in first(step.call().max_seqlen_q(1)).into_iter().zip(before) {
            assert!((after.to_f32() - before.to_f32()).abs() < 2e-3, "{after} for {before}");
        }
    }
}

fn fixed_splits_give_a_packed_request_the_same_bits_in_any_step(device: &Device) {
    for device in &families(device) {
        let step = Step::new(device, &[(1, 900), (90, 200), (1, 10)], [7, 1, 16], 1, 1 << 15);
        let together = step.call().splits(3).forward().unwrap().out;
        for (at, first, queries) in [(0, 0, 1), (1, 1, 90)] {
            let q = step.q.narrow(0, first, queries).unwrap();
            let [used, table] = [&step.used, &step.table].map(|all| all.narrow(0, at, 1).unwrap());
            let starts = vector(device, &[0, queries as i32]);
            let call = Attention::new(&q, &step.k, &step.v).causal(true).max_seqlen_q(queries);
            let alone = call.cu_seqlens_q(&starts).seqused_k(&used).block_table(&table).splits(3);
            let expected = together.narrow(0, first, queries).unwrap().to_bytes().unwrap();
            assert_eq!(alone.forward().unwrap().out.to_bytes().unwrap(), expected);
        }
    }
}

fn a_packed_append_equals_one_for_each_request(device: &Device) {
    let normal = |shape, seed| {
        upload(device, Element::Bf16, &reference::Tensor::normal(shape, Element::Bf16, seed))
    };
    let problem = random(Element::Bf16, [1, 9, 2, 32], [3, 20, 1, 32]);
    let (starts, used, positions) = ([1, 4, 4, 8], [5, 2, 16], [25, 0, 17]);
    let [k_new, v_new] = [4, 5].map(|seed| normal([1, 9, 1, 32], seed));
    let [cos, sin] =
        [6, 7].map(|seed| normal([1, 1, 48, 8], seed).as_strided(0, &[48, 8], &[8, 1]).unwrap());

    let [q, k, v] = inputs(device, &problem);
    let rows = [&q, &k_new, &v_new].map(packed);
    let numbers = [&starts[..], &used, &positions].map(|numbers| vector(device, numbers));
    let call = Attention::new(&rows[0], &k, &v).cu_seqlens_q(&numbers[0]).seqused_k(&numbers[1]);
    let call = call.append(&rows[1], &rows[2]).cu_seqlens_k_new(&numbers[0]).causal(true);
    let call = call.rotary(&cos, &sin, RotaryLayout::Halves).rotary_seqlens(&numbers[2]);
    let out = call.forward().unwrap().out;

    let [_, k_each, v_each] = inputs(device, &problem);
    for at in [0, 2] {
        let (first, count) = (starts[at] as usize, (starts[at + 1] - starts[at]) as usize);
        let [q, k_new, v_new] =
            [&q, &k_new, &v_new].map(|all| all.narrow(1, first, count).unwrap());
        let [k, v, used_here] =
            [&k_each, &v_each, &numbers[1]].map(|all| all.narrow(0, at, 1).unwrap());
        let [cos, sin] =
            [&cos, &sin].map(|all| all.narrow(0, (positions[at] - used[at]) as usize, 20).unwrap());
        let call =
            Attention::new(&q, &k, &v).seqused_k(&used_here).append(&k_new, &v_new).causal(true);
        let alone = call.rotary(&cos, &sin, RotaryLayout::Halves).forward().unwrap().out;
        assert_eq!(
            out.narrow(0, first, count).unwrap().to_bytes().unwrap(),
            alone.to_bytes().unwrap()
        );
    }
    assert_ne!(k.to_bytes().unwrap(), bytes(Element::Bf16, &problem.k));
    assert_eq!(
        [k, v].map(|all| all.to_bytes().unwrap()),
        [k_each, v_each].map(|all| all.to_bytes().unwrap())
    );
}

fn a_cache_write_skips_slots_that_do_not_exist(device: &Device) {
    // Token `t` has the key `t + 1`, and the value `t + 11`.
    let [k, v] = [1, 11].map(|first| {
        let rows: Vec<_> = (first..first + 6u8).flat_map(|value| [bf16::from(value); 16]).collect();
        Tensor::from_slice(device, &rows, &[6, 2, 8]).unwrap()
    });
    let narrow = vector(device, &[4, -1, 0, 6, i32::MAX, 2]);
    for slots in [narrow, vector(device, &[4, -1, 0, 6, (1i64 << 32) + 1, 2])] {
        let both =
            Tensor::zeros(device, DType::Bf16, &[2, 2, 3, 16]).unwrap().transpose(1, 2).unwrap();
        let [k_cache, v_cache] = [0, 8].map(|first| both.narrow(3, first, 8).unwrap());
        CacheWrite::new(&k, &v, &k_cache, &v_cache, &slots).run().unwrap();
        for (cache, slots) in [(k_cache, [3, 0, 6, 0, 1, 0u8]), (v_cache, [13, 0, 16, 0, 11, 0])] {
            assert_eq!(
                cache.to_vec::<bf16>().unwrap(),
                slots.map(|value| [bf16::from(value); 16]).concat()
            );
        }
    }
}

fn unused_queries_get_no_gradient_and_give_none(device: &Device) {
    let [q, k, v] = inputs(device, &random(Element::Bf16, [1, 90, 2, 8], [1, 100, 1, 8]));
    let gradients = |q: &Tensor, used: Option<&Tensor>| {
        let call = Attention::new(q, &k, &v).causal(true).seqused_q(used).deterministic(true);
        let output = call.forward().unwrap();
        let all = call.backward(&output.out, &output.lse, q).unwrap();
        [all.dq, all.dk, all.dv].map(|gradient| gradient.to_vec::<bf16>().unwrap())
    };
    let mut expected = gradients(&q.narrow(1, 0, 37).unwrap(), None);
    expected[0].resize(90 * 16, bf16::ZERO);
    assert_eq!(gradients(&q, Some(&vector(device, &[37]))), expected);
}
