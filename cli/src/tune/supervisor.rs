//! Runs other processes, none of which may hold a search up for ever.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use serde::de::DeserializeOwned;

use super::worker::{Failure, Reply, Request};
use crate::device;

/// For steps that launch no candidate.
pub const PATIENCE: Duration = Duration::from_secs(600);

/// Keeps one [worker](super::worker) alive, and replaces it only after a fault or a time-out.
pub struct Supervisor {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// What a new worker is asked first.
    pub setup: Vec<Request>,
    worker: Option<Process>,
}

impl Supervisor {
    pub fn new(options: &device::Options) -> Result<Self> {
        let program = env::current_exe().context("cannot find this program's own file")?;
        let command = [program.into(), "tune-worker".into()].into_iter().chain(options.arguments());
        Ok(Self { command: command.collect(), setup: Vec::new(), worker: None })
    }

    /// Makes sure of a worker. An error here is no candidate's fault.
    pub fn start(&mut self) -> Result<()> {
        if self.worker.is_none() {
            let mut worker = Process::spawn(&self.command)?;
            for request in &self.setup {
                worker.ask(request, PATIENCE).map_err(|failure| anyhow!(failure.cause))?;
            }
            self.worker = Some(worker);
        }
        Ok(())
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request, limit: Duration) -> Result<T> {
        self.start()?;
        match self.worker.as_mut().expect("it has been started").ask(request, limit) {
            Ok(answer) => Ok(serde_json::from_value(answer)?),
            Err(Failure { cause, is_fatal }) => {
                self.worker.take_if(|_| is_fatal);
                bail!(cause)
            }
        }
    }

    /// Fills the driver's cache from several processes, since one compiles a kernel at a time.
    pub fn compile_side_by_side(&self, folder: Option<&Path>, kernels: &[String]) {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        // Starting a process takes about as long as compiling two kernels.
        let share = kernels.len().div_ceil(cores).max(2);
        let command = &self.command;
        let compile = |kernels: &[String]| {
            let mut helper = Process::spawn(command).ok()?;
            helper.ask(&Request::Open(folder.map(Path::to_owned)), PATIENCE).ok()?;
            helper.ask(&Request::Compile(kernels.to_vec()), PATIENCE).ok()
        };
        if kernels.len() > share {
            thread::scope(|scope| {
                kernels.chunks(share).for_each(|part| drop(scope.spawn(move || compile(part))));
            });
        }
    }
}

struct Process {
    child: Child,
    requests: ChildStdin,
    replies: Receiver<String>,
    complaints: fs::File,
}

impl Process {
    fn spawn(command: &[OsString]) -> Result<Self> {
        let complaints = tempfile::tempfile().context("cannot create a temporary file")?;
        let mut child = Command::new(&command[0])
            .args(&command[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(complaints.try_clone()?)
            .spawn()
            .context("cannot start a worker process")?;
        let (requests, stdout) =
            child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let (lines, replies) = mpsc::channel();
        let forward = move |line| lines.send(line);
        thread::spawn(|| {
            BufReader::new(stdout).lines().map_while(Result::ok).try_for_each(forward)
        });
        Ok(Self { child, requests, replies, complaints })
    }

    fn ask(&mut self, request: &Request, limit: Duration) -> Reply {
        let line = serde_json::to_string(request).unwrap_or_default();
        // A worker that has died shows below, with its reason.
        let _ = writeln!(self.requests, "{line}");
        let cause = match self.replies.recv_timeout(limit) {
            Ok(line) => match serde_json::from_str(&line) {
                Ok(reply) => return reply,
                Err(_) => format!("the worker process printed {line:?}"),
            },
            Err(RecvTimeoutError::Timeout) => format!("no result within {} s", limit.as_secs()),
            Err(RecvTimeoutError::Disconnected) => {
                let status = self.child.wait().map(|status| status.to_string()).unwrap_or_default();
                last_line(&mut self.complaints).unwrap_or(format!("the worker died ({status})"))
            }
        };
        Err(Failure { cause, is_fatal: true })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What a command prints, if it succeeds in time; otherwise its last complaint.
pub fn output_of(command: &mut Command, limit: Duration) -> Result<String> {
    let program = command.get_program().display().to_string();
    let (mut printed, mut complaints) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(printed.try_clone()?).stderr(complaints.try_clone()?);
    let mut child = command.spawn().with_context(|| format!("cannot start {program}"))?;
    let deadline = Instant::now() + limit;
    while child.try_wait()?.is_none() {
        if Instant::now() > deadline {
            child.kill().and_then(|()| child.wait())?;
            bail!("{program} did not finish within {} s", limit.as_secs());
        }
        thread::sleep(Duration::from_millis(20));
    }
    if !child.wait()?.success() {
        bail!(last_line(&mut complaints).unwrap_or(format!("{program} failed")));
    }
    Ok(contents(&mut printed)?)
}

fn contents(file: &mut fs::File) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn last_line(file: &mut fs::File) -> Option<String> {
    let text = contents(file).ok()?;
    let line = text.lines().filter(|line| !line.trim().is_empty()).collect_vec().pop()?;
    Some(line.trim_start_matches("error: ").to_owned())
}
