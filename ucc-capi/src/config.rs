//! Settings: one type behind both the library's and the context's handles.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::FILE;
use ucc::{Config, Result};

use crate::abi::*;
use crate::status::{behind, guard, hand_out, invalid, report, required, take_back};

#[derive(Clone)]
pub struct Settings {
    pub config: Config,
    /// The client's prefix for variables, such as `OMPI`.
    prefix: Option<String>,
    /// The file that the client has named.
    file: Option<PathBuf>,
    /// What the client has set, which overrides whatever is read later.
    changes: Vec<(String, String)>,
}

impl Settings {
    pub fn read(prefix: Option<String>, file: Option<&Path>) -> Result<Self> {
        let file = file.and_then(existing);
        let config = Config::from_env_with(prefix.as_deref(), file.as_deref())?;
        Ok(Self { config, prefix, file, changes: Vec::new() })
    }

    /// Whether the client is Open MPI or its OpenSHMEM, which answer any error by falling back.
    pub fn is_for_open_mpi(&self) -> bool {
        let prefix = self.prefix.as_deref().unwrap_or_default();
        matches!(prefix.trim_end_matches('_'), "OMPI" | "OSHMEM")
    }

    /// Reads the environment as it is now, and `file` or else the same file as before.
    pub fn read_again(&self, file: Option<&Path>) -> Result<Self> {
        let file = file.and_then(existing).or_else(|| self.file.clone());
        let mut settings = Self::read(self.prefix.clone(), file.as_deref())?;
        self.changes.iter().for_each(|(name, value)| settings.set(name, value));
        Ok(settings)
    }

    fn set(&mut self, name: &str, value: &str) {
        self.config.set(name, value);
        self.changes.push((name.into(), value.into()));
    }

    /// Sets a value after checking it, so that the call at fault is the one that fails.
    fn modify(&mut self, function: &str, name: &str, value: &str) -> Result<ucc_status_t> {
        let known = ucc::internals::settings();
        let mut alone = Config::default();
        alone.set(name, value);
        let is_known = known.iter().any(|setting| alone.given(*setting).next().is_some());
        if let (false, Some(complaint)) = (is_known, alone.warnings(&known).pop()) {
            report(function, &invalid(complaint));
            return Ok(UCC_ERR_NOT_FOUND);
        }
        if is_known {
            alone.validate(&known)?;
        }
        self.set(name, value);
        Ok(UCC_OK)
    }

    fn describe(&self, title: &str, flags: ucc_config_print_flags_t) -> String {
        let mut text = String::new();
        if flags & UCC_CONFIG_PRINT_HEADER != 0 {
            text += &format!("#\n# {title}\n#\n");
        }
        if flags & UCC_CONFIG_PRINT_CONFIG == 0 {
            return text;
        }
        for setting in ucc::internals::settings() {
            if flags & UCC_CONFIG_PRINT_DOC != 0 {
                text += &format!("\n# {}\n# Takes {}\n", setting.help(), setting.syntax());
            }
            let mut values: Vec<_> = self.config.given(setting).collect();
            if values.is_empty() {
                values.push((setting.name(), setting.default()));
            }
            for (name, value) in values {
                // A name with a placeholder would not read back as a setting.
                let comment = if name.contains('<') { "# " } else { "" };
                text += &format!("{comment}UCC_{name}={value}\n");
            }
        }
        text
    }
}

/// UCC's interface lets a client name a file that does not exist.
fn existing(file: &Path) -> Option<PathBuf> {
    std::path::absolute(file).ok().filter(|file| !matches!(file.try_exists(), Ok(false)))
}

/// A string, unless it is null or empty.
///
/// # Safety
/// `pointer` is null or a C string that outlives the result.
pub unsafe fn optional<'a>(pointer: *const c_char) -> Option<&'a OsStr> {
    // SAFETY: the caller's contract.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })?;
    (!text.is_empty()).then(|| OsStr::from_bytes(text.to_bytes()))
}

/// # Safety
/// The C contract.
unsafe fn modify(
    function: &str,
    settings: *mut Settings,
    [component, name, value]: [*const c_char; 3],
) -> ucc_status_t {
    guard(function, || {
        let mut settings = required(settings, "config")?;
        required(name, "name")?;
        required(value, "value")?;
        // SAFETY: the caller's contract.
        let text = |pointer| unsafe { optional(pointer) }.unwrap_or_default().to_string_lossy();
        let name = match &*text(component) {
            "" => text(name).into_owned(),
            component => format!("{}_{}", component.replace('/', "_"), text(name)),
        };
        // SAFETY: the caller's contract.
        unsafe { settings.as_mut() }.modify(function, &name, &text(value))
    })
}

/// # Safety
/// The C contract.
unsafe fn print(
    function: &str,
    settings: *mut Settings,
    stream: *mut FILE,
    title: *const c_char,
    flags: ucc_config_print_flags_t,
) {
    guard(function, || {
        // SAFETY: the caller's contract.
        let (settings, title) =
            unsafe { (behind::<Settings>(settings, "config")?, optional(title)) };
        let stream = required(stream, "stream")?;
        let text = settings.describe(&title.unwrap_or_default().to_string_lossy(), flags);
        // SAFETY: the caller's contract.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream.as_ptr()) };
        Ok(UCC_OK)
    });
}

/// Reads the UCC_ variables and the configuration file. With the prefix "APP", APP_UCC_X overrides
/// UCC_X. filename, if that file exists, takes the place of UCC_CONFIG_FILE. Both may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_lib_config_read(
    env_prefix: *const c_char,
    filename: *const c_char,
    config: *mut ucc_lib_config_h,
) -> ucc_status_t {
    guard("ucc_lib_config_read", || {
        let handle = required(config, "config")?;
        // SAFETY: the C contract.
        let (prefix, file) = unsafe { (optional(env_prefix), optional(filename)) };
        let prefix = prefix.map(|prefix| prefix.to_string_lossy().into_owned());
        let settings = Settings::read(prefix, file.map(Path::new))?;
        // SAFETY: the C contract.
        Ok(unsafe { hand_out(settings, handle) })
    })
}

/// Sets a value, by its name without "UCC_". An unknown name gives UCC_ERR_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_lib_config_modify(
    config: ucc_lib_config_h,
    name: *const c_char,
    value: *const c_char,
) -> ucc_status_t {
    // SAFETY: the C contract.
    unsafe { modify("ucc_lib_config_modify", config.cast(), [std::ptr::null(), name, value]) }
}

/// Prints the settings in the form of a configuration file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_lib_config_print(
    config: ucc_lib_config_h,
    stream: *mut FILE,
    title: *const c_char,
    print_flags: ucc_config_print_flags_t,
) {
    // SAFETY: the C contract.
    unsafe { print("ucc_lib_config_print", config.cast(), stream, title, print_flags) }
}

/// Frees the settings. A library that was made from them has its own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_lib_config_release(config: ucc_lib_config_h) {
    // SAFETY: the C contract.
    unsafe { take_back(config.cast::<Settings>()) }
}

/// Sets a value. With the component "tl/ucp", the name "TUNE" means UCC_TL_UCP_TUNE; with NULL it
/// means UCC_TUNE. An unknown name gives UCC_ERR_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_config_modify(
    config: ucc_context_config_h,
    component: *const c_char,
    name: *const c_char,
    value: *const c_char,
) -> ucc_status_t {
    // SAFETY: the C contract.
    unsafe { modify("ucc_context_config_modify", config.cast(), [component, name, value]) }
}

/// Prints the settings in the form of a configuration file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_config_print(
    config: ucc_context_config_h,
    stream: *mut FILE,
    title: *const c_char,
    print_flags: ucc_config_print_flags_t,
) {
    // SAFETY: the C contract.
    unsafe { print("ucc_context_config_print", config.cast(), stream, title, print_flags) }
}

/// Frees the settings. A context that was made from them has its own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_config_release(config: ucc_context_config_h) {
    // SAFETY: the C contract.
    unsafe { take_back(config.cast::<Settings>()) }
}
