"""A language model's steps on a cache of Transformers', with no copying and no planning for each.

The caller's cache stays a plain `DynamicCache`, whose tensors become views of roomier buffers. The
model is shown those buffers as a static cache, so one plan serves every token until they are full.
"""
