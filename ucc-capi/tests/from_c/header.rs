//! Generates the C header from the crate's sources.
//!
//! cbindgen cannot do it: UCC has C enums that must be plain integers in Rust, and an anonymous
//! union.

use std::collections::BTreeMap;

use quote::ToTokens;
use syn::{Attribute, Expr, Fields, FnArg, Item, Lit, Meta, ReturnType, Type};

use crate::support::source;

const TYPE_FILES: [&str; 3] = ["abi/basics", "abi/setup", "abi/collectives"];
const FUNCTION_FILES: [&str; 9] = [
    "status",
    "config",
    "library",
    "handles/context",
    "handles/memory",
    "handles/team",
    "datatype",
    "handles/request",
    "handles/events",
];
const WIDTH: usize = 100;

/// The header, and the names that it declares.
#[derive(Default)]
pub struct Header {
    pub text: String,
    pub constants: Vec<String>,
    /// Each type that has a size, with its fields.
    pub types: BTreeMap<String, Vec<String>>,
    /// Each function, and a declaration of a pointer to it.
    pub functions: BTreeMap<String, String>,
    /// The members of the union that is called `Anonymous`.
    anonymous: Vec<syn::Field>,
}

impl Header {
    pub fn generate() -> Self {
        let mut header = Self::default();
        let items = |file: &&str| {
            let text = std::fs::read_to_string(source(&format!("src/{file}.rs"))).unwrap();
            syn::parse_file(&text).unwrap().items
        };
        TYPE_FILES.iter().flat_map(items).for_each(|item| header.add_definition(item));
        for item in FUNCTION_FILES.iter().flat_map(items) {
            match item {
                Item::Fn(function) if function.sig.abi.is_some() => header.add_function(&function),
                _ => {}
            }
        }
        let frame = include_str!("header.h.in");
        header.text = frame.replace("@DEFINITIONS@\n", &header.text);
        header
    }

    fn add_definition(&mut self, item: Item) {
        match item {
            Item::Macro(enums) => {
                let items = enums.mac.parse_body::<syn::File>().unwrap().items;
                items.into_iter().for_each(|item| self.add_definition(item));
            }
            Item::Enum(item) => self.add_enum(&item),
            Item::Const(item) => {
                let (name, value) = (item.ident.to_string(), text_of(&item.expr));
                let value = match value.strip_prefix('c') {
                    Some(string) => string.into(),
                    None if text_of(&item.ty).starts_with("ucc_") => {
                        self.constants.push(name.clone());
                        format!("(({})({value}))", text_of(&item.ty))
                    }
                    None => {
                        self.constants.push(name.clone());
                        value
                    }
                };
                self.push(&item.attrs, &format!("#define {name} {value}"));
            }
            Item::Type(item) => {
                let name = item.ident.to_string();
                self.push(&item.attrs, &format!("typedef {};", declare(&item.ty, &name)));
                self.types.insert(name, Vec::new());
            }
            Item::Struct(item) if matches!(item.fields, Fields::Unit) => {
                let name = item.ident.to_string();
                // Without its `_t`, a name is only a tag: clients call their variables `ucc_team`.
                if name.ends_with("_t") {
                    self.push(&item.attrs, &format!("typedef struct {} {name};", tag(&name)));
                }
            }
            Item::Struct(item) => self.add_record("struct", &item.ident, &item.attrs, &item.fields),
            Item::Union(item) if item.ident == "Anonymous" => {
                self.anonymous = item.fields.named.into_iter().collect();
            }
            Item::Union(item) => {
                self.add_record("union", &item.ident, &item.attrs, &item.fields.named);
            }
            _ => {}
        }
    }

    fn add_enum(&mut self, item: &syn::ItemEnum) {
        let name = item.ident.to_string();
        let mut text = format!("typedef enum {} {{\n", tag(&name));
        for variant in &item.variants {
            let value = text_of(&variant.discriminant.as_ref().unwrap().1).replace("- ", "-");
            text +=
                &format!("{}    {} = {value},\n", comment(&variant.attrs, "    "), variant.ident);
            self.constants.push(variant.ident.to_string());
        }
        self.push(&item.attrs, &format!("{text}}} {name};"));
        self.types.insert(if name.ends_with("_t") { name } else { format!("enum {name}") }, vec![]);
    }

    fn add_record<'a>(
        &mut self,
        keyword: &str,
        name: &syn::Ident,
        attributes: &[Attribute],
        fields: impl IntoIterator<Item = &'a syn::Field>,
    ) {
        let name = name.to_string();
        let alias = attributes.iter().find_map(|attribute| match &attribute.meta {
            Meta::List(list) if list.path.is_ident("doc") => string_of(&list.parse_args().ok()?),
            _ => None,
        });
        let tagged = alias.unwrap_or_else(|| format!("{keyword} {}", tag(&name)));
        let (mut text, mut names) = (format!("typedef {tagged} {{\n"), Vec::new());
        let mut member = |field: &syn::Field, indent: &str| {
            let name = text_of(&field.ident).replace("r#", "");
            let line = wrap(&format!("{indent}{};", declare(&field.ty, &name)));
            names.push(name);
            format!("{}{line}\n", comment(&field.attrs, indent))
        };
        for field in fields {
            if text_of(&field.ty) == "Anonymous" {
                let members: String =
                    self.anonymous.iter().map(|it| member(it, "        ")).collect();
                text += &format!("    union {{\n{members}    }};\n");
            } else {
                text += &member(field, "    ");
            }
        }
        self.push(attributes, &format!("{text}}} {name};"));
        self.types.insert(if name.ends_with("_t") { name } else { tagged }, names);
    }

    fn add_function(&mut self, function: &syn::ItemFn) {
        let parameter = |input: &FnArg| match input {
            FnArg::Typed(input) => declare(&input.ty, text_of(&input.pat).trim_start_matches('_')),
            FnArg::Receiver(_) => unreachable!("C has no methods"),
        };
        let (name, parameters) = (function.sig.ident.to_string(), function.sig.inputs.iter());
        let declare = |name: &str| {
            declare_function(
                name,
                parameters.clone().map(parameter).collect(),
                &function.sig.output,
            )
        };
        self.push(&function.attrs, &wrap(&format!("{};", declare(&name))));
        let pointer = declare(&format!("(*as_{name})"));
        self.functions.insert(name, pointer);
    }

    /// Adds a declaration. Lines without a comment stay with the line before.
    fn push(&mut self, attributes: &[Attribute], declaration: &str) {
        let text = comment(attributes, "") + declaration;
        let follows_block = self.text.lines().last().is_some_and(|line| line.starts_with('}'));
        let kind_changes =
            self.text.lines().last().and_then(|it| it.chars().next()) != text.chars().next();
        if text.contains('\n') || follows_block || kind_changes {
            self.text += "\n";
        }
        self.text += &(text + "\n");
    }
}

fn text_of(tokens: &impl ToTokens) -> String {
    tokens.to_token_stream().to_string()
}

fn string_of(meta: &Meta) -> Option<String> {
    match &meta.require_name_value().ok()?.value {
        Expr::Lit(syn::ExprLit { lit: Lit::Str(text), .. }) => Some(text.value()),
        _ => None,
    }
}

fn tag(name: &str) -> &str {
    name.strip_suffix("_t").unwrap_or(name)
}

fn is_tag(name: &str) -> bool {
    name.starts_with("ucc_") && !name.ends_with("_t") && !name.ends_with("_h")
}

fn comment(attributes: &[Attribute], indent: &str) -> String {
    let lines: Vec<_> = attributes.iter().filter_map(|it| string_of(&it.meta)).collect();
    match lines.is_empty() {
        true => String::new(),
        false => format!("{indent}/*{} */\n", lines.join(&format!("\n{indent} *"))),
    }
}

/// Breaks a long declaration between its parameters.
fn wrap(declaration: &str) -> String {
    let mut text = String::new();
    for piece in declaration.split_inclusive(", ") {
        if text.lines().last().is_some_and(|line| line.len() + piece.len() > WIDTH) {
            text = format!("{}\n        ", text.trim_end());
        }
        text += piece;
    }
    text
}

/// Declares `name` with the C form of a Rust type.
fn declare(rust: &Type, name: &str) -> String {
    match rust {
        Type::Ptr(pointer) => {
            let constness = if pointer.const_token.is_some() { "const " } else { "" };
            format!("{constness}{}", declare(&pointer.elem, &format!("*{name}")))
        }
        Type::BareFn(function) => {
            let parameter = |input: &syn::BareFnArg| {
                declare(&input.ty, &input.name.as_ref().unwrap().0.to_string())
            };
            let parameters = function.inputs.iter().map(parameter).collect();
            declare_function(&format!("(*{name})"), parameters, &function.output)
        }
        Type::Path(path) => match &path.path.segments[0].arguments {
            // An `Option` of a function is a pointer that may be null.
            syn::PathArguments::AngleBracketed(option) => {
                declare(&syn::parse2(option.args[0].to_token_stream()).unwrap(), name)
            }
            _ if is_tag(&text_of(path)) => format!("struct {} {name}", text_of(path)),
            _ => format!("{} {name}", scalar(&text_of(path))),
        },
        _ => panic!("C has no {}", text_of(rust)),
    }
}

fn declare_function(name: &str, parameters: Vec<String>, output: &ReturnType) -> String {
    let parameters = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
    match output {
        ReturnType::Default => format!("void {name}({parameters})"),
        ReturnType::Type(_, output) => declare(output, &format!("{name}({parameters})")),
    }
}

fn scalar(rust: &str) -> &str {
    match rust {
        "u16" => "uint16_t",
        "u32" => "uint32_t",
        "u64" => "uint64_t",
        "i64" => "int64_t",
        "usize" => "size_t",
        "f64" => "double",
        "c_uint" => "unsigned",
        _ => rust.strip_prefix("c_").unwrap_or(rust),
    }
}
