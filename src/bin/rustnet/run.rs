//! `rustnet run`: starts a command with what any NCCL needs to find the plugin and its profile.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use rustnet::compat::vendor_plugin::DEFAULT_PROFILER_NAME;
use rustnet::compat::wrap_decision::{
    WrapDecision, WrapReason, decide_wrapping, find_listed_plugins, is_vendor_network,
    list_other_plugin_names,
};
use rustnet::config::{Settings, get_settings};
use rustnet::safety::nvls;
use rustnet::tuner::profile::Profile;

use crate::console::print_diagnostic;
use crate::doctor::loader::locate_library;

/// The plugin's file name and SONAME.
pub const LIBRARY_NAME: &str = "librustnet.so";
/// The file that NCCL up to 2.20 opens for `NCCL_NET_PLUGIN=librustnet.so`.
pub const PREFIXED_LIBRARY_NAME: &str = "libnccl-net-librustnet.so.so";
const SEARCH_PATH_VARIABLE: &str = "LD_LIBRARY_PATH";
// The exit codes of a shell that cannot execute a command.
const EXIT_CODE_NOT_EXECUTABLE: u8 = 126;
const EXIT_CODE_NOT_FOUND: u8 = 127;

/// The arguments of `rustnet run`.
#[derive(clap::Args)]
pub struct Options {
    /// Tune with this profile, and pin its digest [default: NCCL_TUNER_CONFIG_FILE]
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Refuse a profile whose digest is not this [default: NCCL_RUSTNET_PROFILE_DIGEST]
    #[arg(long)]
    digest: Option<String>,
    /// The plugin [default: the one installed with this command, or else the dynamic loader's]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// Print the variables for a job script or a Dockerfile, and run nothing
    #[arg(long = "print", value_name = "FORMAT", conflicts_with = "command")]
    #[arg(num_args = 0..=1, default_missing_value = "shell")]
    print_format: Option<PrintFormat>,
    /// The job, or its launcher
    #[arg(trailing_var_arg = true, required_unless_present = "print_format")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum PrintFormat {
    Shell,
    #[value(alias = "dockerfile")]
    Docker,
}

type EnvVariables = Vec<(&'static str, OsString)>;

/// Prints the variables, or replaces this process with the job.
pub fn run_subcommand(options: &Options) -> Result<ExitCode> {
    let library = find_library(options.library.as_deref())?;
    let wrap_decision = predict_wrapping();
    let variables = [
        build_network_variables(options, &library, &wrap_decision)?,
        build_profiler_variables(options, &wrap_decision),
        build_tuner_variables(options)?,
    ]
    .concat();
    let Some((program, arguments)) = options.command.split_first() else {
        for (name, value) in variables {
            let value = value.to_str().with_context(|| format!("{name} is not UTF-8"))?;
            match options.print_format {
                Some(PrintFormat::Docker) => {
                    writeln!(io::stdout(), "ENV {name}=\"{}\"", format_docker_value(name, value)?)?
                }
                _ => writeln!(io::stdout(), "export {name}={}", shlex::try_quote(value)?)?,
            }
        }
        return Ok(ExitCode::SUCCESS);
    };
    let mut job = Command::new(program);
    job.args(arguments).envs(variables);
    let nvls_enable = get_settings().nvls_enable.as_deref();
    if let Some(launch_plan) = nvls::plan_launch(&library, &options.command, nvls_enable) {
        print_diagnostic!("rustnet: {}", launch_plan.warning);
        job.envs(launch_plan.variables);
    }
    let error = job.exec();
    print_diagnostic!("rustnet: cannot run {}: {error}", program.display());
    Ok(ExitCode::from(match error.kind() {
        io::ErrorKind::NotFound => EXIT_CODE_NOT_FOUND,
        _ => EXIT_CODE_NOT_EXECUTABLE,
    }))
}

/// Escapes `value` for a Dockerfile's `ENV`. The search path is prepended to the image's, which
/// this process cannot know.
fn format_docker_value(name: &str, value: &str) -> Result<String> {
    ensure!(!value.contains('\n'), "a Dockerfile cannot hold the line break in {name}");
    let escaped_value = value.replace('\\', r"\\").replace('"', r#"\""#).replace('$', r"\$");
    Ok(if name == SEARCH_PATH_VARIABLE {
        format!("{escaped_value}${{{name}:+:${name}}}")
    } else {
        escaped_value
    })
}

/// Returns the canonical path of the plugin: `explicit_path`, which may be its directory, or else
/// the one installed with this command, or else the dynamic loader's.
pub fn find_library(explicit_path: Option<&Path>) -> Result<PathBuf> {
    let path = match explicit_path {
        Some(path) if path.is_dir() => path.join(LIBRARY_NAME),
        Some(path) => path.into(),
        None => {
            let program = env::current_exe()?;
            // The layouts of a build, of a wheel, and of the tarball or `make install`.
            [".", "../lib/rustnet", "../lib"]
                .into_iter()
                .map(|directory| program.with_file_name(directory).join(LIBRARY_NAME))
                .find(|path| path.exists())
                .or_else(|| locate_library(LIBRARY_NAME))
                .context("found no librustnet.so. Name it with --library")?
        }
    };
    path.canonicalize().with_context(|| format!("cannot find {}", path.display()))
}

/// Returns the job's decision. Its `NCCL_NET` will not name one of NCCL's own transports.
fn predict_wrapping() -> WrapDecision {
    let mut settings = Settings::from_environment();
    settings.net.take_if(|name| !is_vendor_network(name));
    decide_wrapping(&settings)
}

fn build_network_variables(
    options: &Options,
    library: &Path,
    wrap_decision: &WrapDecision,
) -> Result<EnvVariables> {
    let directory = prepare_search_directory(library)?;
    let inherited_paths = env::var_os(SEARCH_PATH_VARIABLE).filter(|paths| !paths.is_empty());
    let inherited_paths =
        inherited_paths.filter(|_| options.print_format != Some(PrintFormat::Docker));
    let other_dirs =
        inherited_paths.iter().flat_map(env::split_paths).filter(|path| *path != directory);
    let search_path = env::join_paths([directory.clone()].into_iter().chain(other_dirs))
        .with_context(|| format!("{} cannot go in {SEARCH_PATH_VARIABLE}", directory.display()))?;
    let mut variables =
        vec![(SEARCH_PATH_VARIABLE, search_path), ("NCCL_NET_PLUGIN_REF_COUNT", "1".into())];
    if get_settings().checks_only {
        // The list also names the plugin that carries the traffic.
        let plugins = get_settings().net_plugin.as_deref().unwrap_or(LIBRARY_NAME);
        variables.push(("NCCL_NET_PLUGIN", plugins.into()));
    } else {
        // With NCCL_NET, a rank that cannot load rustnet fails instead of using another network.
        // A vendor's name does the same, and selects its plugin for wrapping.
        let is_wrapped = matches!(wrap_decision, WrapDecision::Wrapped { .. });
        let network =
            get_settings().net.as_deref().filter(|name| is_wrapped && is_vendor_network(name));
        variables.extend([
            ("NCCL_NET_PLUGIN", LIBRARY_NAME.into()),
            ("NCCL_NET", network.unwrap_or("rustnet").into()),
        ]);
        // The job cannot find a plugin through the list that has just been replaced.
        if let WrapDecision::Wrapped { library: vendor_library, reason } = wrap_decision
            && !matches!(reason, WrapReason::Requested(_))
            && find_listed_plugins(get_settings()).any(|path| path == *vendor_library)
        {
            variables.push(("NCCL_RUSTNET_WRAP", vendor_library.into()));
        }
    }
    Ok(variables)
}

/// Returns a directory that has `library` under both [`LIBRARY_NAME`] and
/// [`PREFIXED_LIBRARY_NAME`]. If it was installed without its alias, symlinks are created in the
/// user's cache, which the nodes of a cluster usually share.
fn prepare_search_directory(library: &Path) -> Result<PathBuf> {
    let has_both_names = |directory: &Path| {
        directory.join(PREFIXED_LIBRARY_NAME).exists()
            && directory.join(LIBRARY_NAME).canonicalize().is_ok_and(|path| path == library)
    };
    let library_dir = library.parent().context("the library is not a file")?;
    // On the search path, all of a prefix's `lib` would shadow the job's own libraries.
    for directory in [library_dir.join("rustnet"), library_dir.into()] {
        if has_both_names(&directory) {
            return Ok(directory);
        }
    }
    let cache_dir =
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache_dir = cache_dir.or_else(|| Some(env::home_dir()?.join(".cache"))).unwrap_or_default();
    let path_hash = rustnet::sys::compute_stable_hash(library);
    let symlink_dir = path::absolute(cache_dir.join(format!("rustnet/{path_hash:016x}")))?;
    // Other ranks may be doing the same, so only the result is checked.
    _ = fs::create_dir_all(&symlink_dir);
    for name in [LIBRARY_NAME, PREFIXED_LIBRARY_NAME] {
        _ = symlink(library, symlink_dir.join(name));
    }
    if has_both_names(&symlink_dir) {
        return Ok(symlink_dir);
    }
    ensure!(library.ends_with(LIBRARY_NAME), "{} must be named {LIBRARY_NAME}", library.display());
    print_diagnostic!(
        "rustnet: cannot make links in {}, so NCCL up to 2.20 will not find the plugin",
        symlink_dir.display()
    );
    Ok(library_dir.into())
}

/// NCCL 2.27 loads a profiler only from a file of its own. The variable would hide one that the user
/// has, so it is not set for an image, whose files this process cannot see.
fn build_profiler_variables(options: &Options, wrap_decision: &WrapDecision) -> EnvVariables {
    let settings = get_settings();
    // NCCL 2.26 closes a profiler that has no table of its versions. That makes it forget the net
    // plugin of the same file, in which it would find the wrapped plugin's tuner.
    if settings.profiler_events.is_none() || matches!(wrap_decision, WrapDecision::Wrapped { .. }) {
        return Vec::new();
    }
    let may_have_profiler = settings.profiler_plugin.is_some()
        || (settings.checks_only && list_other_plugin_names(settings).next().is_some())
        || options.print_format == Some(PrintFormat::Docker)
        || locate_library(DEFAULT_PROFILER_NAME).is_some();
    if may_have_profiler { Vec::new() } else { vec![("NCCL_PROFILER_PLUGIN", LIBRARY_NAME.into())] }
}

fn build_tuner_variables(options: &Options) -> Result<EnvVariables> {
    let settings = get_settings();
    let expected_digest = options.digest.as_ref().or(settings.profile_digest.as_ref());
    let is_other_tuner =
        settings.tuner_plugin.as_ref().is_some_and(|name| !name.contains("rustnet"));
    let inherited_profile =
        settings.tuner_config_file.as_ref().filter(|_| !is_other_tuner).map(PathBuf::from);
    let Some(path) = options.profile.clone().or(inherited_profile) else {
        ensure!(
            expected_digest.is_none(),
            "a digest is pinned, but no profile is named. Give --profile"
        );
        return Ok(Vec::new());
    };
    let digest = read_profile(&path)?.compute_digest().to_string();
    if let Some(expected_digest) = expected_digest {
        let path = path.display();
        ensure!(
            expected_digest.eq_ignore_ascii_case(&digest),
            "the digest of {path} is {digest}, not {expected_digest}"
        );
    }
    Ok(vec![
        ("NCCL_TUNER_PLUGIN", LIBRARY_NAME.into()),
        ("NCCL_TUNER_CONFIG_FILE", path::absolute(path)?.into()),
        ("NCCL_RUSTNET_PROFILE_DIGEST", digest.into()),
    ])
}

/// Reads a tuner profile, and prints a warning for each row that is skipped.
pub fn read_profile(path: &Path) -> Result<Profile> {
    let profile = Profile::read_file(path);
    let profile = profile.with_context(|| format!("cannot use the profile {}", path.display()))?;
    for reason in &profile.skipped_rows {
        print_diagnostic!("rustnet: skipping a row of {}, {reason}", path.display());
    }
    Ok(profile)
}
