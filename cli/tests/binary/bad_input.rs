//! `flashcore run` on bad input: exit code 2, one line that names the cause, and nothing lost.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use safetensors::Dtype::{BF16, BOOL, F16, F32, I32, I64};

use crate::files::{Folder, Input};
use crate::flashcore_in;

fn shaped(q: &[usize], k: &[usize]) -> Input {
    Input::default().zeros("q", F16, q).zeros("k", F16, k).zeros("v", F16, k)
}

fn good() -> Input {
    shaped(&[2, 5, 4, 16], &[2, 7, 2, 16])
}

/// The run is refused, and an earlier result stays as it was.
#[track_caller]
fn assert_refused(input: &[u8], flags: &str, causes: &[&str]) {
    let folder = Folder::new(input);
    std::fs::write(folder.0.path().join("out"), "earlier").unwrap();
    folder.run(flags).refuses(causes);
    assert_eq!((folder.read("out"), folder.file_count()), (b"earlier".into(), 2));
}

#[test]
fn truncated_and_foreign_files() {
    let whole = good().bytes();
    let damaged_header = [&whole[..12], &b"\"\""[..], &whole[14..]].concat();
    for (bytes, cause) in [
        (&whole[..0], "is empty"),
        (&whole[..5], "too short"),
        (&whole[..40], "truncated"),
        (&whole[..whole.len() - 1], "truncated"),
        (&damaged_header, "damaged"),
        (b"PK\x03\x04\0\0\x08\x08\0\0\0\0", "torch.save"),
        (b"\x93NUMPY\x01\0v\0{'descr'", "NumPy"),
        (b"version https://git-lfs", "Git LFS"),
        (b"q,k,v\n1,2,3\n", "not a safetensors file"),
    ] {
        assert_refused(bytes, "", &[cause]);
    }
}

#[test]
fn missing_tensors_wrong_types_and_mismatched_shapes() {
    let cases: &[(Input, &[&str])] = &[
        (good().without("k").zeros("key", F16, &[1]), &["no tensor `k`", "key, q, v"]),
        (Input::default(), &["no tensor `q`"]),
        (good().zeros("q", F32, &[2, 5, 4, 16]), &["`q` is f32", "f16 or bf16"]),
        (good().zeros("v", BF16, &[2, 7, 2, 16]), &["`v`", "bf16"]),
        (good().zeros("seqused_k", I64, &[2]), &["`seqused_k` is i64", "i32"]),
        (good().zeros("mask", F32, &[5, 7]), &["`mask` is f32", "bool"]),
        (good().zeros("bias", BF16, &[5, 7]), &["`bias` is bf16"]),
        (good().zeros("dout", F16, &[2, 6, 4, 16]), &["`dout`", "[2, 6, 4, 16]"]),
        (good().zeros("dlse", F32, &[2, 4, 5]), &["`dlse`", "no `dout`"]),
        (good().zeros("dout", F16, &[2, 5, 4, 16]).zeros("dlse", F32, &[2, 5, 4]), &["`dlse`"]),
        (good().zeros("v", F16, &[2, 8, 2, 16]), &["`v`", "[2, 8, 2, 16]"]),
        (good().zeros("mask", BOOL, &[5, 6]), &["`mask`", "broadcast"]),
        (good().zeros("sinks", F32, &[3]), &["`sinks`"]),
        (shaped(&[2, 5, 4, 16], &[2, 7, 2, 32]), &["`k`", "head dim 32"]),
        (shaped(&[2, 5, 4, 16], &[3, 7, 2, 16]), &["`k`", "batch"]),
        (shaped(&[2, 4, 5, 16], &[2, 2, 7, 16]), &["7 heads", "bhsd"]),
        (shaped(&[1, 5, 1, 20], &[1, 5, 1, 20]), &["`q`", "20"]),
        (shaped(&[1, 5, 1, 584], &[1, 5, 1, 584]), &["`q`", "576"]),
        (shaped(&[5, 16], &[5, 16]), &["`q`", "[5, 16]"]),
        (shaped(&[1, 1, 5, 1, 16], &[1, 5, 1, 16]), &["`q`"]),
    ];
    for (input, causes) in cases {
        assert_refused(&input.bytes(), "", causes);
    }
}

#[test]
fn lengths_and_page_numbers_out_of_range() {
    let packed = |starts: &[i32]| {
        let input = shaped(&[9, 2, 16], &[9, 2, 16]).integers("cu_seqlens_k", &[3], &[0, 4, 9]);
        input.integers("cu_seqlens_q", &[starts.len()], starts)
    };
    let paged = |page_size| shaped(&[1, 1, 2, 16], &[3, page_size, 2, 16]);
    for (input, cause) in [
        (packed(&[4, 5, 9]), "`cu_seqlens_q` starts at 4"),
        (packed(&[0, 5, 4]), "`cu_seqlens_q` decreases"),
        (packed(&[0, 5, 10]), "only 9 rows"),
        (packed(&[0, 9]), "`cu_seqlens_k`"),
        (packed(&[]), "`cu_seqlens_q` is empty"),
        (packed(&[0, 5, 9]).zeros("mask", BOOL, &[4, 5]), "`mask`"),
        (good().integers("seqused_k", &[2], &[7, 8]), "`seqused_k[1]` is 8"),
        (good().integers("seqused_k", &[2], &[-1, 7]), "`seqused_k[0]` is -1"),
        (paged(16).integers("block_table", &[1, 2], &[0, 3]), "`block_table[0, 1]` is 3"),
        (paged(0).zeros("block_table", I32, &[1, 2]), "pages of 0 rows"),
    ] {
        assert_refused(&input.bytes(), "", &[cause]);
    }
}

#[test]
fn bad_flags() {
    for (flags, cause) in [
        ("--scale nan", "`scale`"),
        ("--scale big", "--scale"),
        ("--softcap -1", "`softcap`"),
        ("--window-left -1", "leave the flag out"),
        ("--align middle", "top-left"),
        ("--arch sm_75", "sm_80"),
        ("--kernel fastest", "hopper_f16"),
        ("--kernels nowhere", "nowhere"),
        ("--casual", "--causal"),
    ] {
        assert_refused(&good().bytes(), flags, &[cause]);
    }
}

#[test]
fn paths_that_cannot_be_used() {
    let folder = Folder::new(&good().bytes());
    for (arguments, cause) in [
        ("run absent -o out", "cannot read absent"),
        ("run . -o out", "cannot read ."),
        ("run in", "--output"),
        ("run in -o .", "is a folder"),
        ("run in -o absent/out", "cannot write absent/out"),
        ("run in -o ./in", "is the input"),
    ] {
        flashcore_in(folder.0.path(), arguments).refuses(&[cause]);
    }
    assert_eq!((folder.read("in"), folder.file_count()), (good().bytes(), 1));
}

#[test]
fn a_gpu_that_is_not_there() {
    let folder = Folder::new(&good().bytes());
    let mut command = crate::command("run in -o out --device gpu");
    command.current_dir(folder.0.path()).env("CUDA_VISIBLE_DEVICES", "");
    crate::finish(&mut command).refuses(&["no ", "driver"]);
}

#[test]
fn a_header_with_one_byte_changed_runs_or_is_refused_in_one_line() {
    let whole = good().integers("seqused_k", &[2], &[7, 3]).bytes();
    let header_end = 8 + usize::from(u16::from_le_bytes([whole[0], whole[1]]));
    let mut random = SmallRng::seed_from_u64(0);
    for _ in 0..150 {
        let mut bytes = whole.clone();
        bytes[random.random_range(0..header_end)] = b"0189,[]\"-\n\xff"[random.random_range(0..11)];
        let folder = Folder::new(&bytes);
        match folder.run("--device sim") {
            finished if finished.code == Some(0) => {
                assert_eq!(folder.result("out").0, [2, 5, 4, 16])
            }
            finished => finished.refuses(&[]),
        }
    }
}
