//! NCCL's configuration files, read by the rules of NCCL 2.32 (`src/misc/param.cc`).
//!
//! In a job, NCCL copies them into the environment before it opens the plugin. The `rustnet`
//! command has no NCCL to do that, so it calls [`load_variables`] before it reads any setting.

use std::path::{Path, PathBuf};
use std::{env, fs};

use rustnet::sys::environment;

/// NCCL reads a longer line as several lines.
const MAX_LINE_BYTES: usize = 4095;
const MAX_VALUE_BYTES: usize = 1023;
const USER_FILE_VARIABLE: &str = "NCCL_CONF_FILE";

/// A line that is neither blank nor a comment.
pub struct ConfigLine {
    pub path: PathBuf,
    /// Counted from 1.
    pub line_number: usize,
    pub text: String,
}

impl ConfigLine {
    /// Returns the variable's name and value. NCCL knows no `export`, quotes or trailing comments,
    /// and trims nothing, so `NCCL_X = 1` sets no variable that anything reads.
    pub fn parse_assignment(&self) -> Option<(&str, &str)> {
        let (name, value) = self.text.split_once('=')?;
        let is_name_byte = |byte: u8| byte == b'_' || byte.is_ascii_alphanumeric();
        let value_len = value.len().min(MAX_VALUE_BYTES);
        let value = (0..=value_len).rev().find_map(|len| value.get(..len))?;
        (!name.is_empty() && name.bytes().all(is_name_byte)).then_some((name, value))
    }
}

/// The names of the variables that [`load_variables`] added to the environment.
pub struct LoadedVariables(Vec<String>);

impl LoadedVariables {
    /// Removes the variables, so that child processes do not inherit them.
    pub fn unload_variables(self) {
        environment::set_variables(&Vec::from_iter(
            self.0.iter().map(|name| (name.as_str(), None)),
        ));
    }
}

/// Sets each variable that is not set yet: the environment takes precedence, even with an empty
/// value, and then the first assignment. `sysroot` is the parent of `etc`.
pub fn load_variables(sysroot: &Path) -> LoadedVariables {
    // A job has consumed these before NCCL reads the files. Our child processes would obey them.
    let is_startup_variable = |name: &str| name.starts_with("LD_") || name == USER_FILE_VARIABLE;
    let mut names = Vec::new();
    for (name, value) in read_lines(sysroot).iter().filter_map(ConfigLine::parse_assignment) {
        if env::var_os(name).is_none() && !is_startup_variable(name) {
            environment::set_variables(&[(name, Some(value))]);
            names.push(name.into());
        }
    }
    LoadedVariables(names)
}

/// Returns the lines of `NCCL_CONF_FILE`, or else `~/.nccl.conf`, and then of `/etc/nccl.conf`.
/// A file that cannot be read is skipped.
pub fn read_lines(sysroot: &Path) -> Vec<ConfigLine> {
    let get_default_user_path = || {
        let mut path = env::var_os("HOME")?;
        path.push("/.nccl.conf");
        Some(path)
    };
    let user_conf_path = env::var_os(USER_FILE_VARIABLE).filter(|path| !path.is_empty());
    let user_conf_path = user_conf_path.or_else(get_default_user_path).map(PathBuf::from);
    let paths = user_conf_path.into_iter().chain([sysroot.join("etc/nccl.conf")]);
    paths.flat_map(|path| split_lines(&path, &fs::read(&path).unwrap_or_default())).collect()
}

fn split_lines(path: &Path, contents: &[u8]) -> Vec<ConfigLine> {
    let mut lines = Vec::new();
    for (line, line_number) in contents.split(|&byte| byte == b'\n').zip(1..) {
        for chunk in line.chunks(MAX_LINE_BYTES) {
            let c_string = chunk.split(|&byte| byte == 0).next().unwrap_or_default();
            let text = String::from_utf8_lossy(c_string.strip_suffix(b"\r").unwrap_or(c_string));
            // With CR line endings, a comment takes in the assignments that follow it.
            let is_comment = text.trim_start().starts_with('#') && !text.contains('\r');
            if !text.trim().is_empty() && !is_comment {
                lines.push(ConfigLine { path: path.into(), line_number, text: text.into() });
            }
        }
    }
    lines
}
