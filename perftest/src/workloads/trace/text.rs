//! Makes strict JSON of a file as an editor, Windows or Python may have saved it.

/// Decodes `bytes`, and blanks what JSON forbids but means nothing. Lines keep their numbers.
pub fn to_json(bytes: Vec<u8>) -> anyhow::Result<String> {
    let mut text = ucc::internals::config::decode(&bytes).map_err(anyhow::Error::msg)?.into_bytes();
    tidy(&mut text);
    Ok(String::from_utf8(text).expect("only whole characters are replaced"))
}

/// The string that takes the place of a number that is not finite.
pub const NOT_FINITE: &str = "?";

/// What stands for each token outside strings. PyTorch writes the non-finite numbers bare.
#[rustfmt::skip]
const REPLACEMENTS: [(&str, &str); 9] = [
    ("True", "true"), ("False", "false"), ("None", "null"),
    ("-Infinity", r#""?"      "#), ("Infinity", r#""?"     "#), ("-inf", r#""?" "#),
    ("inf", r#""?""#), ("NaN", r#""?""#), ("nan", r#""?""#),
];

fn tidy(text: &mut [u8]) {
    let (mut at, mut comma, mut previous) = (0, None, b' ');
    while let Some(&byte) = text.get(at) {
        let rest = &mut text[at..];
        if byte.is_ascii_whitespace() {
            at += 1;
        } else if let Some(length) = comment(rest) {
            rest[..length].iter_mut().filter(|byte| **byte != b'\n').for_each(|byte| *byte = b' ');
        } else if let Some(replacement) = replacement(rest) {
            rest[..replacement.len()].copy_from_slice(replacement.as_bytes());
        } else {
            let length = if byte == b'"' { string(rest) } else { 1 };
            if let (b']' | b'}', Some(comma)) = (byte, comma) {
                text[comma] = b' ';
            }
            comma = (byte == b',' && !b"[{,".contains(&previous)).then_some(at);
            (at, previous) = (at + length, byte);
        }
    }
}

fn replacement(rest: &[u8]) -> Option<&'static str> {
    if matches!(rest[0], b'0'..=b'9' | b'"' | b',' | b':' | b'[' | b']') {
        return None;
    }
    REPLACEMENTS.iter().find(|(token, _)| rest.starts_with(token.as_bytes())).map(|pair| pair.1)
}

/// The length of the comment or Markdown fence that `rest` starts with.
fn comment(rest: &[u8]) -> Option<usize> {
    match rest {
        [b'#' | b'`', ..] | [b'/', b'/', ..] => {
            Some(rest.iter().position(|&byte| byte == b'\n').unwrap_or(rest.len()))
        }
        [b'/', b'*', body @ ..] => {
            Some(body.windows(2).position(|pair| pair == b"*/").map_or(rest.len(), |end| end + 4))
        }
        _ => None,
    }
}

/// The length of the string that `rest` starts with.
fn string(rest: &[u8]) -> usize {
    let mut at = 1;
    while let Some(&byte) = rest.get(at) {
        at += if byte == b'\\' { 2 } else { 1 };
        if byte == b'"' {
            break;
        }
    }
    at
}
