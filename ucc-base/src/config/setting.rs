//! Settings that document themselves.

use std::marker::PhantomData;

use super::Value;

/// Declares settings whose help is also their rustdoc, and the list of them.
#[macro_export]
macro_rules! settings {
    ($($id:ident: $type:ty = $name:literal, $default:literal, $help:literal $(, $mark:ident)?;)*) => {
        $(
            #[doc = $help]
            pub static $id: $crate::config::Setting<$type> =
                $crate::config::Setting::new($name, $default, $help)$(.$mark())?;
        )*

        /// Every setting of this module.
        pub static SETTINGS: &[&dyn $crate::config::AnySetting] = &[$(&$id),*];
    };
}

/// A named, typed setting, declared as a static and read with [`Config::get`](super::Config::get).
#[derive(Debug)]
pub struct Setting<T> {
    name: &'static str,
    default: &'static str,
    help: &'static str,
    agreed: bool,
    value: PhantomData<fn() -> T>,
}

impl<T> Setting<T> {
    /// Declares `UCC_<name>`. The default is written as a user would write it.
    pub const fn new(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self { name, default, help, agreed: false, value: PhantomData }
    }

    /// Marks a setting that must be equal on all ranks of a team.
    #[doc(hidden)] // Not API.
    pub const fn agreed(self) -> Self {
        Self { agreed: true, ..self }
    }
}

impl<T: Value> Setting<T> {
    /// An empty value stands for the default, unless it has a meaning in the type.
    pub(super) fn read(&self, text: &str) -> Result<T, String> {
        T::parse(text)
            .or_else(|why| if text.is_empty() { T::parse(self.default) } else { Err(why) })
    }
}

/// A [`Setting`] of any type.
pub trait AnySetting: Sync {
    /// The name, without `UCC_`. `<NAME>` in it stands for any transport's name.
    fn name(&self) -> &'static str;

    /// The value when it is not set.
    fn default(&self) -> &'static str;

    /// What it does.
    fn help(&self) -> &'static str;

    /// The accepted forms.
    fn syntax(&self) -> String;

    /// Whether it must be equal on all ranks of a team.
    fn is_agreed(&self) -> bool;

    /// Checks a value, and gives a form of it that all its spellings share.
    fn check(&self, text: &str) -> Result<String, String>;
}

#[doc(hidden)] // Not API.
impl<T: Value> AnySetting for Setting<T> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn default(&self) -> &'static str {
        self.default
    }

    fn help(&self) -> &'static str {
        self.help
    }

    fn syntax(&self) -> String {
        T::syntax()
    }

    fn is_agreed(&self) -> bool {
        self.agreed
    }

    fn check(&self, text: &str) -> Result<String, String> {
        self.read(text).map(|value| format!("{value:?}"))
    }
}
