//! A client of MUNGE, by which Slurm's nodes prove to each other whose a process is. Its library is
//! loaded at run time.
//!
//! A stranger can guess a key that is made of a job's number, but cannot get a credential of the
//! job's user.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libc::{gid_t, uid_t};
use libloading::Library;

use super::message::Proof;

type Encode = unsafe extern "C" fn(*mut *mut c_char, *mut c_void, *const u8, c_int) -> c_int;
type Decode = unsafe extern "C" fn(
    *const c_char,
    *mut c_void,
    *mut *mut u8,
    *mut c_int,
    *mut uid_t,
    *mut gid_t,
) -> c_int;

pub(super) struct Munge {
    encode: Encode,
    decode: Decode,
    /// As the daemon sees it, which differs inside a user namespace.
    user: uid_t,
    _library: Library,
}

impl Munge {
    /// `None` without the library, or if no daemon answers.
    pub(super) fn get() -> Option<&'static Self> {
        static MUNGE: OnceLock<Option<Munge>> = OnceLock::new();
        MUNGE.get_or_init(Self::load).as_ref()
    }

    fn load() -> Option<Self> {
        // SAFETY: loading the library runs nothing, and the functions have these signatures.
        let munge = unsafe {
            let library = Library::new("libmunge.so.2").ok()?;
            let encode = *library.get("munge_encode").ok()?;
            let decode = *library.get("munge_decode").ok()?;
            Self { encode, decode, user: 0, _library: library }
        };
        let proof = Proof::default();
        Some(Self { user: munge.user_of(&munge.credential(&proof), &proof)?, ..munge })
    }

    /// Says that this process's user has made `proof`. It is empty if the daemon refuses.
    pub(super) fn credential(&self, proof: &Proof) -> Vec<u8> {
        let mut text = null_mut();
        // SAFETY: the proof is readable. On success, `text` is a C string that this side frees.
        unsafe {
            if (self.encode)(&mut text, null_mut(), proof.as_ptr(), proof.len() as c_int) != 0 {
                return Vec::new();
            }
            let credential = CStr::from_ptr(text).to_bytes().to_vec();
            libc::free(text.cast());
            credential
        }
    }

    /// Whether `credential` says that a process of the same user has made `proof`.
    pub(super) fn accepts(&self, credential: &[u8], proof: &Proof) -> bool {
        self.user_of(credential, proof) == Some(self.user)
    }

    fn user_of(&self, credential: &[u8], proof: &Proof) -> Option<uid_t> {
        let text = CString::new(credential).ok()?;
        let (mut payload, mut bytes, mut user) = (null_mut(), 0, 0);
        // SAFETY: all outputs are writable. The payload is null, or else has `bytes` and is this
        // side's to free, also after an error.
        unsafe {
            let none = null_mut();
            let status =
                (self.decode)(text.as_ptr(), none, &mut payload, &mut bytes, &mut user, null_mut());
            let is_valid =
                status == 0 && bytes as usize == proof.len() && *payload.cast::<Proof>() == *proof;
            libc::free(payload.cast());
            is_valid.then_some(user)
        }
    }
}
