mod managed;
mod openai;
mod upstream;
