//! Tests of the `flashcore` binary, run as a user runs it.

mod bad_input;
mod bench;
mod check;
mod files;
mod fp8;
mod gpu;
mod mutations;
mod profile;
mod run;
mod steps;
mod tune;

use std::path::Path;
use std::process::{Command, Output};

/// What one run of the binary left behind.
struct Finished {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

/// Runs the binary in `folder`, with arguments that are separated by spaces.
fn flashcore_in(folder: &Path, arguments: &str) -> Finished {
    finish(command(arguments).current_dir(folder))
}

fn flashcore(arguments: &str) -> Finished {
    finish(&mut command(arguments))
}

fn command(arguments: &str) -> Command {
    let built = env!("CARGO_BIN_EXE_flashcore");
    let mut command = Command::new(std::env::var_os("FLASHCORE_BIN").unwrap_or(built.into()));
    command.args(arguments.split_whitespace());
    command
}

fn finish(command: &mut Command) -> Finished {
    let Output { status, stdout, stderr } = command.output().expect("the binary starts");
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    Finished { code: status.code(), stdout: text(stdout), stderr: text(stderr) }
}

impl Finished {
    #[track_caller]
    fn exits_with(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        self
    }

    /// It exited with 2, and printed one line that has all of `causes` in it.
    #[track_caller]
    fn refuses(self, causes: &[&str]) {
        let Self { stdout, stderr, .. } = self.exits_with(2);
        assert_eq!((stdout.as_str(), stderr.lines().count()), ("", 1), "{stderr}");
        assert!(stderr.starts_with("error: "), "{stderr}");
        for cause in causes {
            assert!(stderr.contains(cause), "{stderr} should mention {cause:?}");
        }
    }

    #[track_caller]
    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).expect("the output is JSON")
    }
}
