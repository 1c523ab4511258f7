//! `rustnet install`: puts the plugin where the loader finds it by name, for every program.
//!
//! The loader reads its cache at each `dlopen`, so this reaches processes that are already running.
//! It makes a copy, because a directory in that cache can supply any library to any of root's
//! programs, and an environment's directory is often writable by a user.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;

use crate::atomic_file::replace_file;
use crate::console::print_status;
use crate::run::{LIBRARY_NAME, PREFIXED_LIBRARY_NAME, find_library};

/// The plugin and its aliases.
pub const LIBRARY_NAMES: [&str; 3] =
    [LIBRARY_NAME, PREFIXED_LIBRARY_NAME, "libnccl-net-rustnet.so"];
const INSTALL_DIR: &str = "/usr/local/lib/rustnet-system";
/// Numbered to come before `/usr/local/lib`, which may have an older copy.
const LD_CONF_PATH: &str = "/etc/ld.so.conf.d/00-rustnet.conf";
/// Makes ldconfig rebuild its cache without updating other libraries' symlinks.
const REBUILD_CACHE_OPTION: &str = "-X";

/// The arguments of `rustnet install`.
#[derive(clap::Args)]
pub struct Options {
    /// The plugin, with its aliases beside it [default: the one installed with this command]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
}

/// Copies the plugin and its aliases to [`INSTALL_DIR`], and adds that to the loader's cache.
pub fn install_plugin(options: &Options) -> Result<ExitCode> {
    ensure!(
        geteuid().is_root(),
        "this needs root: {}\nWith no root, start jobs with `rustnet run -- COMMAND`",
        format_install_command()
    );
    let library = find_library(options.library.as_deref())?;
    ensure!(library.ends_with(LIBRARY_NAME), "{} is not named {LIBRARY_NAME}", library.display());
    let read_library = |name| {
        let path = library.with_file_name(name);
        // Copying through a symlink would give a process two plugins.
        ensure!(!path.is_symlink(), "{} is only a link. Run `make`", path.display());
        fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let contents = LIBRARY_NAMES.into_iter().map(read_library).collect::<Result<Vec<_>>>()?;
    rustix::process::umask(0o022.into());
    for (name, library_bytes) in LIBRARY_NAMES.iter().zip(contents) {
        install_file(&Path::new(INSTALL_DIR).join(name), &library_bytes)?;
    }
    install_file(LD_CONF_PATH.as_ref(), format!("{INSTALL_DIR}\n").as_bytes())?;
    run_ldconfig(REBUILD_CACHE_OPTION)?;
    ensure!(
        run_ldconfig("--print-cache")?.contains(&format!("{INSTALL_DIR}/{LIBRARY_NAME}")),
        "the loader does not list the copy in {INSTALL_DIR}. Either {} is damaged or for another \
         architecture, or /etc/ld.so.conf does not include {LD_CONF_PATH}",
        library.display()
    );
    print_status!("Copied {} to {INSTALL_DIR}.", library.display());
    print_status!("NCCL_NET_PLUGIN={LIBRARY_NAME} now selects it in any program.");
    Ok(ExitCode::SUCCESS)
}

/// Removes the files that [`install_plugin`] wrote, and rebuilds the loader's cache.
pub fn uninstall_plugin() -> Result<ExitCode> {
    ensure!(geteuid().is_root(), "this needs root");
    let mut installed_paths = vec![PathBuf::from(LD_CONF_PATH)];
    installed_paths.extend(LIBRARY_NAMES.map(|name| Path::new(INSTALL_DIR).join(name)));
    installed_paths.retain(|path| path.exists());
    for path in &installed_paths {
        fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))?;
        print_status!("Removed {}.", path.display());
    }
    if installed_paths.is_empty() {
        print_status!("There is nothing of `rustnet install` to remove.");
    }
    if fs::remove_dir(INSTALL_DIR)
        .is_err_and(|error| error.kind() == io::ErrorKind::DirectoryNotEmpty)
    {
        print_status!("Left {INSTALL_DIR}, which has other files.");
    }
    run_ldconfig(REBUILD_CACHE_OPTION)?;
    Ok(ExitCode::SUCCESS)
}

/// Returns the shell command with which this user installs the plugin. It has this program's
/// absolute path, since sudo resets `PATH`.
pub fn format_install_command() -> String {
    let program = env::current_exe().unwrap_or("rustnet".into());
    let program = program.to_string_lossy();
    let sudo_prefix = if geteuid().is_root() { "" } else { "sudo " };
    format!("{sudo_prefix}{} install", shlex::try_quote(&program).unwrap_or_default())
}

/// Whether `library` is a copy that [`install_plugin`] made, and would now replace with other bytes.
pub fn is_stale(library: &Path) -> bool {
    library.starts_with(INSTALL_DIR)
        && find_library(None)
            .is_ok_and(|source_path| fs::read(source_path).ok() != fs::read(library).ok())
}

fn install_file(path: &Path, contents: &[u8]) -> Result<()> {
    fs::create_dir_all(path.with_file_name(""))
        .with_context(|| format!("cannot write {}", path.display()))?;
    replace_file(path, contents, Some(0o644))
}

fn run_ldconfig(option: &str) -> Result<String> {
    let output = Command::new("/sbin/ldconfig").arg(option).stderr(Stdio::inherit()).output();
    let output = output.context("cannot run /sbin/ldconfig")?;
    ensure!(output.status.success(), "ldconfig ended with {}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
