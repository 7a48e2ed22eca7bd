//! Cuts PTX text into tokens, dropping comments.

use crate::ParseError;

/// A stream of words, strings and single punctuation marks.
///
/// Dots and `::` belong to a word, so `ld.shared::cta.b32` is one token, and so is `%tid.x`.
pub struct Tokens<'a> {
    /// The text from the next token on.
    rest: &'a str,
    line: u32,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut tokens = Self { rest: text.trim_start_matches('\u{feff}'), line: 1 };
        tokens.skip_blanks();
        tokens
    }

    /// The line of the next token.
    pub fn line(&self) -> u32 {
        self.line
    }

    /// The next token, which is empty at the end of the text.
    pub fn peek(&self) -> &'a str {
        let bytes = self.rest.as_bytes();
        let mut length = 0;
        loop {
            match bytes[length..] {
                [b':', b':', ..] => length += 2,
                [byte, ..] if byte.is_ascii_alphanumeric() || b"_$%.".contains(&byte) => {
                    length += 1
                }
                [b'"', ..] if length == 0 => return &self.rest[..self.end_of("\"", 1)],
                _ => return &self.rest[..self.rest.ceil_char_boundary(length.max(1))],
            }
        }
    }

    pub fn take(&mut self) -> Result<&'a str, ParseError> {
        let token = self.peek();
        if token.is_empty() {
            return Err(self.error("the text ends too early".into()));
        }
        self.advance(token.len());
        self.skip_blanks();
        Ok(token)
    }

    /// Takes the next token if it is `token`.
    pub fn eat(&mut self, token: &str) -> bool {
        self.peek() == token && self.take().is_ok()
    }

    pub fn expect(&mut self, token: &str) -> Result<(), ParseError> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(&format!("`{token}`"))) }
    }

    /// Takes an integer or a single-precision float, as its bits.
    pub fn number(&mut self) -> Result<u64, ParseError> {
        let negative = self.eat("-");
        let text = self.peek().trim_end_matches('U');
        let bits = match text.split_at_checked(2) {
            Some(("0x" | "0X" | "0f" | "0F", digits)) => u64::from_str_radix(digits, 16).ok(),
            Some(("0b" | "0B", digits)) => u64::from_str_radix(digits, 2).ok(),
            _ if text.contains('.') => {
                let value: f32 = text.parse().map_err(|_| self.unexpected("a number"))?;
                self.take()?;
                return Ok(if negative { -value } else { value }.to_bits().into());
            }
            _ => u64::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }).ok(),
        };
        let bits = bits.ok_or_else(|| self.unexpected("a number"))?;
        self.take()?;
        Ok(if negative { bits.wrapping_neg() } else { bits })
    }

    /// Takes a size or a count.
    pub fn size(&mut self) -> Result<u32, ParseError> {
        let size = self.number()?;
        if size > 1 << 24 {
            return Err(self.error(format!("the size {size} is too large")));
        }
        Ok(size as u32)
    }

    /// Takes one or more items with commas between them.
    pub fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, ParseError>,
    ) -> Result<Vec<T>, ParseError> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn skip_line(&mut self) {
        self.advance(self.end_of("\n", 0));
        self.skip_blanks();
    }

    pub fn error(&self, message: String) -> ParseError {
        ParseError { line: self.line, message }
    }

    pub fn unexpected(&self, wanted: &str) -> ParseError {
        self.error(format!("expected {wanted}, found `{}`", self.peek()))
    }

    fn skip_blanks(&mut self) {
        loop {
            self.advance(self.rest.len() - self.rest.trim_ascii_start().len());
            match self.rest.as_bytes() {
                [b'/', b'/', ..] => self.advance(self.end_of("\n", 2)),
                [b'/', b'*', ..] => self.advance(self.end_of("*/", 2)),
                _ => return,
            }
        }
    }

    /// The position after the first `mark` from `start` on, or the end of the text.
    fn end_of(&self, mark: &str, start: usize) -> usize {
        self.rest[start..].find(mark).map_or(self.rest.len(), |at| start + at + mark.len())
    }

    fn advance(&mut self, bytes: usize) {
        let (passed, rest) = self.rest.split_at(bytes);
        self.line += passed.bytes().filter(|&byte| byte == b'\n').count() as u32;
        self.rest = rest;
    }
}
