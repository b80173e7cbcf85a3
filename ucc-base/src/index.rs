//! Indexing of tables by their own kind of id.

/// Lets `table[id]` read and write an entry of one of the table's fields.
#[macro_export]
macro_rules! impl_index {
    ($table:ident[$id:ident: $key:ty] -> $entry:ty = $field:ident[$position:expr]) => {
        impl std::ops::Index<$key> for $table {
            type Output = $entry;

            #[inline(always)]
            fn index(&self, $id: $key) -> &$entry {
                &self.$field[$position]
            }
        }

        impl std::ops::IndexMut<$key> for $table {
            #[inline(always)]
            fn index_mut(&mut self, $id: $key) -> &mut $entry {
                &mut self.$field[$position]
            }
        }
    };
}
