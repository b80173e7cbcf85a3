//! A context, and the handles that point to it. It frees or orphans them when it is destroyed.

mod context;
mod events;
mod memory;
mod request;
mod team;
