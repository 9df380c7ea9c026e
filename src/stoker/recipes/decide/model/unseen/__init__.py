"""Choices and questions that training never had, judged by their text with the pretrained encoder."""
